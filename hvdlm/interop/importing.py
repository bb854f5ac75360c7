"""A Hugging Face model as an ordinary checkpoint."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from hvdlm import overrides
from hvdlm.checkpoint import format
from hvdlm.errors import UserError
from hvdlm.interop import settings
from hvdlm.interop.hub import Source
from hvdlm.interop.weights import parts
from hvdlm.model.transformer import Transformer, outline
from hvdlm.outputs import Output
from hvdlm.scoring.packed import token_log_probs
from hvdlm.text.form import Form
from hvdlm.text.huggingface import HuggingFace, configured_specials, deterministic_model
from hvdlm.text.normalizing import Normalizer
from hvdlm.text.tokenizer import Specials, Tokenizer

log = logging.getLogger(__name__)

#: Chat models name the marks of a turn as their start and end, but learnt plain text between these.
_TURN_MARKS = {"<|im_start|>": "<|endoftext|>", "<|im_end|>": "<|endoftext|>", "<|eot_id|>": "<|end_of_text|>"}
_SAMPLES = ["The ferry leaves before the market opens.", "Über den Fluss führt keine Brücke", "我们明天 9 点见"]
_TOLERANCE = 0.01  # nats a sentence


def import_hf(name: str, output: Output, specials: Specials, normalizer: Normalizer) -> tuple[Transformer, Tokenizer]:
    source = Source(name)
    source.fetch("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    theirs = source.read_json("config.json")
    config = overrides.build(settings.from_theirs(theirs, name))
    config.check()
    tokenizer = _tokenizer(source, theirs, specials).normalizing(normalizer).in_form(Form())
    model = outline(config.model, tokenizer.ids.size).eval()
    _fill(model, source)
    if find_spec("transformers"):
        _compare_with_transformers(model, tokenizer, source)
    else:
        log.warning("transformers is not installed, so the scores are not compared with its own")
    format.write(output, format.Contents(config, tokenizer, model.state_dict()))
    return model, tokenizer


def _tokenizer(source: Source, theirs: dict[str, Any], named: Specials) -> Tokenizer:
    data = source.file("tokenizer.json").read_bytes()
    vocabulary, configured = deterministic_model(data), configured_specials(source.folder)

    def symbol(role: str) -> str | None:
        given = theirs.get(f"{role}_token_id")
        first = given[0] if given and isinstance(given, list) else given
        piece = vocabulary.id_to_token(first) if isinstance(first, int) and first >= 0 else None
        piece = piece or getattr(configured, role)
        plain = _TURN_MARKS.get(piece, piece)
        return plain if plain and vocabulary.token_to_id(plain) is not None else piece

    end = symbol("eos")
    tokenizer = HuggingFace(data, named, Specials(bos=symbol("bos") or end, eos=end))
    rows = theirs.get("vocab_size", tokenizer.ids.size)
    if rows < tokenizer.ids.size:
        raise UserError(f"{source.name} has {tokenizer.ids.size:,} tokens, and weights for {rows:,}; give it its own")
    return HuggingFace(data, replace(tokenizer.ids, size=rows))  # spare rows take part in the softmax


def _fill(model: Transformer, source: Source) -> None:
    """Besides the model, only one of their tensors is in memory at a time."""
    weights = {}
    with ExitStack() as stack:
        holders = {}
        for path in source.weight_files():
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise UserError(f"{path} is truncated or damaged ({error}); fetch it again") from error
            holders.update(dict.fromkeys(file.keys(), file))
        for name, shaped in model.named_parameters():
            weights[name] = torch.empty(shaped.shape)
            for part in parts(name, len(shaped), model.config):
                tensor = holders.pop(part.name).get_tensor(part.name) if part.name in holders else None
                if tensor is None or tensor.shape != (len(part.rows), *shaped.shape[1:]):
                    raise UserError(f"{source.name} lacks a {part.name} that fits its config.json; fetch both again")
                weights[name][part.rows] = tensor.float()
    if unused := [name for name in holders if name != "lm_head.weight" and not name.endswith("inv_freq")]:
        raise UserError(f"{source.name} has weights that hvdlm would ignore, such as {unused[0]}; choose another model")
    model.load_state_dict(weights, assign=True)


@torch.inference_mode()
def _compare_with_transformers(model: Transformer, tokenizer: Tokenizer, source: Source) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    precision = {"dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype": torch.float32}
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        source.folder, use_safetensors=True, trust_remote_code=False, **precision
    )
    worst = 0.0
    for sentence in tokenizer.encode_all(_SAMPLES).sentences():
        tokens = sentence[: model.config.max_len]
        ours = token_log_probs(model, tokens, np.array([len(tokens)]), tokenizer.ids.bos).sum()
        ids = torch.tensor([tokenizer.ids.bos, *tokens.tolist()])
        log_probs = reference(ids[None, :-1]).logits[0].log_softmax(-1)
        difference = abs(float(log_probs.gather(1, ids[1:, None]).sum()) - float(ours))
        if not difference <= _TOLERANCE:
            raise UserError(
                f"hvdlm's score of a sentence is {difference:.3g} nats from transformers', so {source.name} has a "
                "setting that it does not follow. Nothing was written; choose another model, and report this one"
            )
        worst = max(worst, difference)
    log.info("The scores of %d sentences agree with transformers' to %.1g nats", len(_SAMPLES), worst)
