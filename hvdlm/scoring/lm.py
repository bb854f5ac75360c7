"""A trained model, ready to use."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvdlm.checkpoint.format import Checkpoint
from hvdlm.checkpoint.store import is_mixture
from hvdlm.checkpoint.unfinished import find_and_warn, is_run_finished
from hvdlm.cluster.communicator import Communicator
from hvdlm.cluster.gpus import gpu_count, require_kernels
from hvdlm.common.errors import UserError
from hvdlm.model.causality import require_causal
from hvdlm.model.transformer import Block, Transformer
from hvdlm.scoring import ALL_CONTEXT, perplexity
from hvdlm.scoring.context import Documents
from hvdlm.scoring.figures import Perplexity
from hvdlm.scoring.inference import load_in
from hvdlm.scoring.mixing.folder import StoredMixture
from hvdlm.scoring.neural import NeuralModel
from hvdlm.scoring.scorer import Scorer
from hvdlm.scoring.token_model import TokenModel
from hvdlm.text.formats import TextFormat
from hvdlm.text.reading import chunks


def load(
    model: str | os.PathLike[str],
    device: str | torch.device | None = None,
    precision: str = "fp32",
    *,
    block: type[Block] = Block,
) -> "LanguageModel":
    """Load a run (its best checkpoint, else its newest), one checkpoint or a mixture, on a GPU if there is one.

    `precision` is fp32, tf32 (which is fp32 on a CPU, or on a GPU before Ampere) or bf16. `block` is for a model that
    was trained with a block of your own.
    """
    name, place = os.fspath(model), choose_device(device)
    opened = partial(open_network, device=place, precision=precision, block=block)
    return LanguageModel(name, StoredMixture(name).model(opened) if is_mixture(name) else opened(find_and_warn(name)))


def open_network(
    checkpoint: Checkpoint, device: torch.device, precision: str, block: type[Block] = Block
) -> NeuralModel:
    transformer = load_in(precision, checkpoint, block, device)
    require_causal(block, checkpoint.config.model, device, torch.bfloat16 if precision == "bf16" else torch.float32)
    network = NeuralModel(transformer, checkpoint.tokenizer(), checkpoint.config, precision)
    network.digest = checkpoint.weights_digest
    network.finished = is_run_finished(checkpoint)
    return network


def choose_device(name: str | torch.device | None) -> torch.device:
    gpus = 0 if str(name) == "cpu" else gpu_count()
    text = str(name or ("cuda" if gpus else "cpu"))
    if text == "cuda" and gpus:
        text = f"cuda:{torch.cuda.current_device()}"
    known = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if text not in known:
        raise UserError(f"there is no device {name} here; choose one of {', '.join(known)}")
    require_kernels(torch.device(text))
    return torch.device(text)


class LanguageModel:
    """Made by `hvdlm.load`. All log probabilities are natural logs."""

    def __init__(self, name: str, model: TokenModel, keeps_case: bool = False) -> None:
        # These three are for hvdlm's own commands and adapters.
        self.model = model
        self.tokenizer = tokenizer = model.tokenizer
        self.scorer = Scorer(name, model, tokenizer, keeps_case)
        #: Whether the run that trained the model has finished. None for an imported or averaged model.
        self.finished = model.finished
        self.bos_id: int = tokenizer.ids.bos
        self.eos_id: int = tokenizer.ids.eos
        self.unk_id: int | None = tokenizer.ids.unk
        self.vocab_size: int = tokenizer.ids.size

    @property
    def pieces(self) -> list[str]:
        """The name of each id."""
        return self.tokenizer.pieces

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def module(self) -> Transformer:
        """The `torch.nn.Module`."""
        if not isinstance(self.model, NeuralModel):
            raise UserError(
                f"{self.scorer.name} is not a network, so it has no module; load a run, a checkpoint, or a mixture's "
                "folder network-1"
            )
        return self.model.module

    def encode(self, text: str) -> list[int]:
        """The token ids of `text`, without start or end symbols."""
        return self.tokenizer.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(self._checked(ids))

    def score(self, sentences: Iterable[str]) -> list[float]:
        """The log probability of each sentence, its end symbol included."""
        return [float(scores.sum(dtype=np.float64)) for scores in self._token_scores(sentences)]

    def score_tokens(self, sentences: Iterable[str]) -> list[list[float]]:
        """For each sentence, the log probability of each of its tokens and then of the end symbol."""
        return [scores.tolist() for scores in self._token_scores(sentences)]

    def _token_scores(self, sentences: Iterable[str]) -> Iterator[NDArray[np.float32]]:
        for chunk in chunks(_texts(sentences), 1 << 20):
            block, scores = self.scorer.scored(chunk)
            yield from np.split(scores, block.lengths.cumsum()[:-1])

    def perplexity(
        self,
        file: str | os.PathLike[str],
        *,
        kaldi: bool = False,
        text_field: str | None = None,
        plain: bool = False,
        encoding: str = "utf-8",
        trn: bool = False,
        keep_empty: bool = False,
        document_field: str | None = None,
        context: int | Literal["all"] | None = None,
    ) -> Perplexity:
        """Measure perplexity on a text or `.h5` file.

        The result has the figures of `hvdlm-ppl` as attributes, such as `ppl` and `word_ppl`. `context` is as its
        `--context`, and has the same default.
        """
        depth = ALL_CONTEXT if context == "all" else context
        if not (depth is None or (isinstance(depth, int) and depth >= 0)):
            raise UserError(f'context={context!r} is not a number of sentences; give one, or "all"')
        if depth:
            self._require_context()
        form = TextFormat(encoding, kaldi, text_field, plain, trn, keep_empty, document_field)
        return perplexity.of_file(self.scorer, os.fspath(file), form, Communicator(), Documents(depth))

    def start(self, context: Iterable[str] = ()) -> Any:
        """The state before a sentence's first token. Step it with `bos_id` first.

        `context` holds the sentences before it in its document, of which the model reads the latest.
        """
        texts, before = list(_texts(context)), self.scorer.empty_context(ALL_CONTEXT)
        if not texts:
            return self.model.start()
        self._require_context()
        for sentence in self.scorer.sentences(self.tokenizer.encode_all(texts, keep_empty=True), texts):
            before = before.then(sentence)
        return self.model.start(before.ids)

    def _require_context(self) -> None:
        if not self.model.known_context:
            raise UserError(
                f"{self.scorer.name} saw single sentences only; give no context, train with data.context, or mix it "
                "with hvdlm-mix"
            )

    def step(self, states: Sequence[Any], tokens: Iterable[int]) -> tuple[Tensor, list[Any]]:
        """Read one token in each state. Returns [batch, vocabulary] for the next token, and new states.

        The given states stay as they were, and may differ in length.
        """
        if len(ids := self._checked(tokens)) != len(states):
            raise UserError(f"step got {len(states)} states and {len(ids)} tokens; give one token for each state")
        if not ids:
            return torch.empty(0, self.vocab_size, device=self.device), []
        return self.model.step(states, ids)

    def generate(
        self,
        prompts: Iterable[str],
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        max_tokens: int = 200,
        seed: int | None = None,
    ) -> list[str]:
        """Each prompt, continued to the end of its sentence. Temperature 0 takes the most likely token."""
        if not (temperature >= 0 and 0 <= top_p <= 1):
            raise UserError("temperature must be 0 or more, and top_p from 0 to 1")
        random = torch.Generator()
        random.manual_seed(random.seed() if seed is None else seed)
        prompts = list(_texts(prompts))
        encoded, texts = [self.encode(prompt) for prompt in prompts], []
        for first in range(0, len(encoded), 64):
            batch = encoded[first : first + 64]
            texts += _complete(self.model, batch, max_tokens, temperature, top_p, random)
        return [self._as_typed(prompt, self.decode(ids)) for prompt, ids in zip(prompts, texts, strict=True)]

    def _as_typed(self, prompt: str, sentence: str) -> str:
        """Restore the prompt as the user typed it, since the model read it in its own case and punctuation."""
        typed, read = " ".join(prompt.split()), self.decode(self.encode(prompt))
        rest = sentence.removeprefix(read)
        if self.tokenizer.form.case and typed.upper() == typed != read:
            rest = rest.upper()
        elif self.tokenizer.form.case and typed != read:
            rest = rest.lower()
        return typed + rest

    def _checked(self, ids: Iterable[int]) -> list[int]:
        result = [int(i) for i in ids]
        if bad := [i for i in result if not 0 <= i < self.vocab_size]:
            raise UserError(f"id {bad[0]} is outside this model's vocabulary of {self.vocab_size}; use lm.encode")
        return result


def _texts(texts: Iterable[str]) -> Iterable[str]:
    if isinstance(texts, str):
        raise UserError("expected a list of sentences, and got one string; pass [text]")
    return texts


def draw(log_probs: Tensor, temperature: float, top_p: float, random: torch.Generator) -> list[int]:
    """One token for each row, from the most likely ones that make up `top_p` of the probability."""
    if not temperature:
        return log_probs.argmax(-1).tolist()
    scaled = (log_probs.double() - log_probs.amax(-1, keepdim=True)) / temperature
    probs = scaled.softmax(-1)
    if top_p < 1:  # the sort takes longer than a small model does
        falling, ids = probs.sort(descending=True)
        falling[:, 1:][falling.cumsum(-1)[:, :-1] >= top_p] = 0
        probs.scatter_(1, ids, falling)
    sums = probs.cumsum(-1)
    chances = torch.rand(len(sums), 1, dtype=sums.dtype, generator=random).to(sums.device)
    return torch.searchsorted(sums, chances * sums[:, -1:], right=True)[:, 0].tolist()


def _complete(
    model: TokenModel,
    prompts: Sequence[list[int]],
    max_tokens: int,
    temperature: float,
    top_p: float,
    random: torch.Generator,
) -> list[list[int]]:
    """Each prompt with its continuation, up to the end symbol."""
    ids = model.tokenizer.ids
    texts = [[ids.bos, *prompt] for prompt in prompts]
    states = {i: model.read(text[:-1]) for i, text in enumerate(texts)}
    banned = [i for i in (ids.bos, ids.unk) if i is not None and i != ids.eos]
    for _ in range(max_tokens):
        if not states:
            break
        log_probs, after = model.step(list(states.values()), [texts[i][-1] for i in states])
        log_probs[:, banned] = -torch.inf
        drawn = draw(log_probs, temperature, top_p, random)
        for i, token in zip(states, drawn, strict=True):
            texts[i].append(token)
        states = {i: state for i, state, token in zip(states, after, drawn, strict=True) if token != ids.eos}
    return texts
