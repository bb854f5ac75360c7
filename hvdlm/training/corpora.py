"""Opening a run's corpora, and checking that all ranks have the same ones and the same settings."""

import logging
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from hvdlm.cluster.communicator import Communicator, shared
from hvdlm.config import Config, flatten
from hvdlm.data import builtin
from hvdlm.data.corpus import Corpus
from hvdlm.errors import UserError
from hvdlm.text.form import Form
from hvdlm.text.tokenizer import Tokenizer
from hvdlm.version import VERSION

log = logging.getLogger(__name__)

#: Paths, and settings that affect one rank only or that only rank 0 acts on.
_MAY_DIFFER = (
    *("run_dir", "init_from", "data.train", "data.dev", "log.", "sync.timeout_seconds", "sync.backend"),
    *("checkpoint.every_minutes", "checkpoint.keep_"),
    *(f"train.{name}" for name in ("micro_batch_tokens", "compile", "cuda_graphs", "activation_checkpointing")),
    *("train.precision", "train.max_minutes"),
)


@dataclass(frozen=True)
class Corpora:
    train: list[Corpus]
    weights: list[float]
    dev: list[Corpus]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """In the form of the training text, which the model records."""
        return self.train[0].tokenizer.in_form(reduce(Form.joined, (corpus.form for corpus in self.train)))

    @property
    def vocab_size(self) -> int:
        return self.tokenizer.ids.size

    @property
    def epoch_tokens(self) -> int:
        return round(sum(len(corpus.tokens) * weight for corpus, weight in zip(self.train, self.weights, strict=True)))

    @property
    def train_identity(self) -> list[list[Any]]:
        """By which a resumed run knows its corpora again."""
        return [[corpus.fingerprint, weight] for corpus, weight in zip(self.train, self.weights, strict=True)]

    @property
    def dev_identity(self) -> str | None:
        return self.dev[0].fingerprint if self.dev else None

    @property
    def dev_text(self) -> str | None:
        return f"{len(self.dev[0])}:{self.dev[0].words}:{self.dev[0].bytes}" if self.dev else None

    def check_unchanged(self) -> None:
        for corpus in self.train:
            corpus.check_unchanged()

    def require_tokenizer(self, owner: str, tokenizer: Tokenizer) -> None:
        tokenizer.require_same(owner, self.tokenizer, self.train[0].path)


def open_corpora(config: Config, comm: Communicator, scratch: Path) -> Corpora:
    train, dev = [source.path for source in config.data.train], list(config.data.dev)
    if not any(comm.gather_json(bool(train), "has_data")):
        train, builtin_dev = ([str(path)] for path in _share_builtin(config, comm, scratch))
        dev = dev or builtin_dev
    with comm.together():
        if not train:
            raise UserError("data.train is set on other ranks, but not on this one; give all the same settings")
        corpora = Corpora(
            [Corpus(Path(path).expanduser()) for path in train],
            [source.weight for source in config.data.train] or [1.0],
            [Corpus(Path(path).expanduser()) for path in dev],
        )
        for other in corpora.train[1:] + corpora.dev:
            corpora.tokenizer.require_same(train[0], other.tokenizer, other.path)
    _compare_ranks(config, corpora, comm)
    return corpora


def _share_builtin(config: Config, comm: Communicator, scratch: Path) -> tuple[Path, Path]:
    """Rank 0 makes it and sends it, since other hosts may have another Python, and so another text."""
    paths = scratch / "train.h5", scratch / "dev.h5"
    with comm.together():
        if config.init_from:
            raise UserError("init_from needs text to fine-tune on; set data.train")
        if comm.rank == 0:
            log.info("No data.train is given, so this run trains on the built-in corpus: Python's reference manual")
            paths = builtin.ensure(Path(config.run_dir).expanduser() / "builtin")
    for path in paths:
        content = comm.broadcast_bytes(path.read_bytes() if comm.rank == 0 else b"", "builtin")
        if comm.rank:
            path.write_bytes(content)
    return paths


def _compare_ranks(config: Config, corpora: Corpora, comm: Communicator) -> None:
    def summary(corpus: Corpus) -> str:
        return f"{len(corpus):,} sentences with fingerprint {corpus.fingerprint[:12]}"

    mine: dict[str, Any] = {
        "the version of hvdlm": VERSION,
        "the corpus in data.train": [summary(corpus) for corpus in corpora.train],
        "the weights in data.train": corpora.weights,
        "the corpus in data.dev": [summary(corpus) for corpus in corpora.dev],
        **{key: value for key, value in flatten(config).items() if not key.startswith(_MAY_DIFFER)},
    }
    first, *others = comm.gather_json(mine, "settings")
    for rank, theirs in enumerate(others, 1):
        for key, value in first.items():
            if theirs.get(key) != value:
                message = f"rank {rank} differs from rank 0 in {key}: {theirs.get(key)}, against {value}"
                raise shared(UserError(f"{message}; give all ranks the same"))
