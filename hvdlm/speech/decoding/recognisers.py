"""Speech recognisers from transformers: CTC models give emissions, and Whisper gives n-best lists.

Only safetensors are loaded, and no code of a model's own is run.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hvdlm.cluster import threads
from hvdlm.common.errors import UserError, require
from hvdlm.speech.decoding.audio import Samples
from hvdlm.speech.decoding.segments import Candidate

#: In seconds: the most that a model hears at once, and of that, what a CTC model hears only as context on each side.
_CHUNK, _OVERLAP = 30, 3
#: Convolutions need some samples, so shorter audio is padded with silence.
_SHORTEST = 0.1
#: Whisper's chunks end at the quietest tenth of a second in their last third.
_PAUSE, _PAUSES_TRIED = 0.1, 100


def open_recogniser(name: str, device: torch.device) -> "CtcRecogniser | Whisper":
    transformers = require("transformers", "hf")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _loaded(name, transformers.AutoConfig)
    if config.model_type == "whisper":
        return Whisper(name, config, transformers.AutoModelForSpeechSeq2Seq, device)
    if type(config) not in transformers.MODEL_FOR_CTC_MAPPING:
        raise UserError(f"{name} is a {config.model_type} model; give a CTC model or Whisper as --recogniser")
    return CtcRecogniser(name, config, transformers.AutoModelForCTC, device)


def _loaded(name: str, kind: Any, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers, the hub and safetensors each have their own
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"cannot load the recogniser {name} ({cause}); give a folder or a name on the hub, of a model with "
            "safetensors weights and a tokenizer"
        ) from error


class _Recogniser:
    """The weights wait until there is audio, since stored emissions need only the tokens."""

    def __init__(self, name: str, config: Any, kind: Any, device: torch.device) -> None:
        self._transformers = require("transformers", "hf")
        self.name, self._config, self._kind, self._device = name, config, kind, device
        self._tokenizer = _loaded(name, self._transformers.AutoTokenizer)

    @cached_property
    def _features(self) -> Any:
        return _loaded(self.name, self._transformers.AutoFeatureExtractor)

    @cached_property
    def _model(self) -> Any:
        options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
        model, found = _loaded(self.name, self._kind, **options)
        if any("head" in name for name in found["missing_keys"]):
            raise UserError(f"{self.name} has no output layer; give a model that was fine-tuned for recognition")
        return model.to(self._device).eval()

    @property
    def rate(self) -> int:
        return int(self._features.sampling_rate)

    def _inputs(self, samples: Samples) -> Any:
        threads.adjust()
        padded = np.pad(samples, (0, max(0, int(_SHORTEST * self.rate) - len(samples))))
        return self._features(padded, sampling_rate=self.rate, return_tensors="pt").to(self._device)


class CtcRecogniser(_Recogniser):
    @property
    def tokens(self) -> dict[str, int]:
        space = str(getattr(self._tokenizer, "word_delimiter_token", None))
        return {" " if name == space else name: column for name, column in self._tokenizer.get_vocab().items()}

    @property
    def blank(self) -> int | None:
        """transformers trains its CTC models with the padding as the blank."""
        return getattr(self._config, "pad_token_id", None)

    @torch.inference_mode()
    def emissions(self, samples: Samples) -> NDArray[np.float16]:
        """[frames, tokens] as log probabilities. Long audio is heard in chunks that overlap."""
        overlap, done = _OVERLAP * self.rate, 0
        parts: list[NDArray[np.float16]] = []
        while not parts or done < len(samples):
            first = max(0, done - overlap)
            chunk = samples[first : first + _CHUNK * self.rate]
            end = first + len(chunk) - (overlap if first + len(chunk) < len(samples) else 0)
            log_probs = self._model(**self._inputs(chunk)).logits[0].log_softmax(-1)
            low, high = (round((place - first) * len(log_probs) / max(1, len(chunk))) for place in (done, end))
            parts.append(log_probs[low:high].half().cpu().numpy())
            done = end
        return np.concatenate(parts)


class Whisper(_Recogniser):
    def chunks(self, samples: Samples) -> Iterator[Samples]:
        size, pause = _CHUNK * self.rate, int(_PAUSE * self.rate)
        while len(samples) > size:
            first = size - _PAUSES_TRIED * pause
            quietest = int(np.square(samples[first:size]).reshape(-1, pause).sum(1).argmin())
            chunk, samples = np.split(samples, [first + quietest * pause + pause // 2])
            yield chunk
        yield samples

    @torch.inference_mode()
    def hypotheses(self, chunk: Samples, beam: int, language: str | None) -> tuple[str, list[Candidate]]:
        """The greedy text, and a beam's distinct texts with their log probabilities, the best first."""
        model = self._model
        heard = model.get_encoder()(self._inputs(chunk).input_features)
        prompt = torch.tensor([self._prompt(heard, language)], device=self._device)

        def generated(width: int) -> Any:
            """Whisper's own `generate` would return the best text `width` times."""
            return self._transformers.GenerationMixin.generate(
                model,
                encoder_outputs=type(heard)(**heard),  # it is changed in place
                decoder_input_ids=prompt,
                num_beams=width,
                num_return_sequences=width,
                max_length=model.config.max_target_positions // 2,
                return_dict_in_generate=True,
                output_scores=True,
            )

        def text_of(ids: torch.Tensor) -> str:
            return " ".join(self._tokenizer.decode(ids, skip_special_tokens=True).split())

        found = generated(max(2, beam))
        lengths = (found.beam_indices >= 0).sum(1)  # the scores are divided by them
        scores: dict[str, float] = {}
        for ids, score in zip(found.sequences, (found.sequences_scores * lengths).tolist(), strict=True):
            scores.setdefault(text_of(ids), score)
        candidates = [Candidate(text, score, 0.0, 0) for text, score in scores.items()]
        return text_of(generated(1).sequences[0]), sorted(candidates, key=lambda each: -each.acoustic)

    def _prompt(self, heard: Any, language: str | None) -> list[int]:
        settings = self._model.generation_config
        if not getattr(settings, "is_multilingual", False):
            return [settings.decoder_start_token_id, settings.no_timestamps_token_id]
        if not language:
            spoken = int(self._model.detect_language(encoder_outputs=heard)[0])
        elif (spoken := settings.lang_to_id.get(f"<|{language}|>")) is None:
            raise UserError(f"{self.name} does not know the language {language}; give a code such as en or de")
        return [
            settings.decoder_start_token_id,
            spoken,
            settings.task_to_id["transcribe"],
            settings.no_timestamps_token_id,
        ]
