"""`--plan --memory`: whether a run fits cards of a given size, and what would make it fit. No model is run."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from hvdlm.config import Config
from hvdlm.dtypes import DTYPES
from hvdlm.errors import UserError
from hvdlm.model.transformer import require_block
from hvdlm.overrides import Settings, as_typed
from hvdlm.planning.forecast import shown_settings
from hvdlm.runs.stored import corpus_size, stored_to_describe, vocabulary_size
from hvdlm.settings import Stored, resolve
from hvdlm.sizing.defaults import SOME_CORPUS
from hvdlm.sizing.rules import CorpusSize
from hvdlm.training.footprint import footprint
from hvdlm.training.memory import SPARE, beside_the_model, passes_to_try, wants_sharding
from hvdlm.training.teachers import find_teacher
from hvdlm.training.weights import model_to_train

log = logging.getLogger(__name__)

_GPU = torch.device("cuda")
_MOST_RANKS = 256
#: Settings that save memory, with the least harmful first.
_SAVINGS: list[Settings] = [
    {"train.micro_batch_tokens": "auto"},
    {"sync.shard_optimizer": "auto", "sync.shard_weights": "auto"},
    {"train.activation_checkpointing": True},
    {"optim.average": None},
    {"sync.reduce_type": "grad", "sync.grad_bits": 32},
    {"lora.rank": 16},
    {"lora.rank": 16, "train.activation_checkpointing": True},
    {"lora.rank": 16, "lora.base_dtype": "bf16", "train.activation_checkpointing": True},
]


@dataclass(frozen=True)
class _Fit:
    config: Config
    fits: bool
    sharded: bool
    #: The largest pass that fits, or else the smallest that would do, and the bytes with that.
    tokens: int
    size: int


@dataclass(frozen=True)
class _Question:
    given: Settings
    stored: Stored
    corpus: CorpusSize
    ranks: int
    #: The bytes of a card that are left for the model in training.
    room: float

    def answer(self) -> _Fit:
        config, vocab_size = resolve(self.given, self.stored, corpus=self.corpus).config, self.corpus.vocab_size
        dtype = DTYPES.get(config.train.precision, torch.bfloat16)
        sharded = wants_sharding(config, vocab_size, self.ranks, dtype, _GPU, self.room)
        needs = footprint(config, vocab_size, self.ranks, sharded, dtype, _GPU)
        tokens = math.ceil(config.train.batch_tokens / self.ranks)
        if config.train.pass_cap:
            tokens, room = min(tokens, config.train.pass_cap), self.room
        else:
            room, sizes = (1 - SPARE) * self.room, passes_to_try(tokens)
            tokens = next((size for size in sizes if needs.with_pass(size) <= room), sizes[-1])
        return _Fit(config, needs.with_pass(tokens) <= room, sharded, tokens, needs.with_pass(tokens))


def fitting(
    given: Settings, gigabytes: float, ranks: int, vocab_size: int | None, tokens: int | None
) -> dict[str, Any]:
    """Cards are sold in units of 2^30 bytes, so `gigabytes` is too."""
    stored = stored_to_describe(given)
    asked = resolve(given, stored).config
    require_block(asked.model)
    if asked.train.budget_minutes and not stored.trained:
        log.info("The sizes for train.budget_minutes come from a timing on the card, so these are without it")
    corpus = _corpus(asked, vocab_size, tokens)
    beside = beside_the_model(map(find_teacher, asked.train.teacher), _GPU)
    question = _Question(given, stored, corpus, ranks, gigabytes * 2**30 - beside)
    fit = question.answer()
    model = model_to_train(fit.config, corpus.vocab_size)
    return {
        "parameters": model.parameter_count,
        "trained_parameters": model.trained_count,
        **shown_settings(fit.config),
        "ranks": ranks,
        "shard_weights": fit.sharded,
        "micro_batch_tokens": fit.tokens,
        "memory_bytes": fit.size + beside,
        "fits": fit.fits,
        "would_fit": None if fit.fits else "; or ".join(_remedies(question)) or "a smaller model",
    }


def _corpus(config: Config, vocab_size: int | None, tokens: int | None) -> CorpusSize:
    vocab_size = vocabulary_size(config, vocab_size)
    if not vocab_size and config.data.train:
        raise UserError(f"{config.data.train[0].path} is not here, so its vocabulary is unknown; add --vocab-size N")
    corpus = corpus_size(config) or SOME_CORPUS
    if tokens:
        corpus = corpus.scaled_to(tokens)
    return replace(corpus, vocab_size=vocab_size or corpus.vocab_size)


def _remedies(question: _Question) -> Iterator[str]:
    """Each is enough by itself."""
    found: list[Settings] = []
    for saving in _SAVINGS:
        if "lora.rank" in saving and question.given.get("lora.rank"):
            saving = {key: value for key, value in saving.items() if key != "lora.rank"}
        elif "lora.rank" in saving and not question.stored.init:
            continue
        is_needless = any(enough.keys() <= saving.keys() for enough in found)
        if not is_needless and _fits(replace(question, given={**question.given, **saving})):
            found.append(saving)
            yield " ".join(f"{key}={as_typed(value)}" for key, value in saving.items())
    ranks = 2 * question.ranks
    while ranks <= _MOST_RANKS and not _fits(replace(question, ranks=ranks)):
        ranks *= 2
    if ranks <= _MOST_RANKS:
        yield f"{ranks} ranks"


def _fits(question: _Question) -> bool:
    try:
        return question.answer().fits
    except UserError:  # these settings do not go together, or would make it another run
        return False
