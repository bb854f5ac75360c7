"""Perplexity, divided among the ranks of a job."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from hvdlm.cluster.communicator import Communicator, shared
from hvdlm.data.corpus import is_hdf5
from hvdlm.data.hdf5 import read_hdf5
from hvdlm.data.writer import no_sentences
from hvdlm.model.transformer import Transformer
from hvdlm.scoring.packed import token_log_probs
from hvdlm.text.formats import TextFormat, read_records
from hvdlm.text.reading import chunks, display_name
from hvdlm.text.tokenizer import Encoded, Tokenizer
from hvdlm.text.unknowns import Misfits


def exp(nats: float) -> float:
    return math.inf if nats > 700 else math.exp(nats)


@dataclass
class Perplexity:
    """`tokens` counts one end symbol a sentence, and so does the divisor of `word_ppl`. `nll` is in nats."""

    sentences: int = 0
    words: int = 0
    tokens: int = 0
    unknown: int = 0
    bytes: int = 0
    nll: float = 0.0

    @property
    def ppl(self) -> float:
        return exp(self.nll / self.tokens)

    @property
    def word_ppl(self) -> float:
        return exp(self.nll / (self.words + self.sentences))

    @property
    def bits_per_byte(self) -> float:
        return self.nll / math.log(2) / self.bytes

    def as_dict(self) -> dict[str, Any]:
        names = ("sentences", "words", "tokens", "unknown", "nll", "ppl", "word_ppl", "bits_per_byte")
        return {name: getattr(self, name) for name in names}


def measure(
    model: Transformer,
    tokenizer: Tokenizer,
    blocks: Iterable[Encoded],
    comm: Communicator,
    batch_tokens: int | None = None,
) -> Perplexity:
    """Score this rank's `blocks`, and return the total over all ranks."""
    mine = Perplexity()
    with comm.together():
        for block in blocks:
            if len(block.tokens):
                scores = token_log_probs(model, block.tokens, block.lengths, tokenizer.ids.bos, batch_tokens)
                mine.nll -= float(scores.sum(dtype=np.float64))
            mine.sentences += len(block.lengths)
            mine.words += block.words
            mine.tokens += len(block.tokens)
            mine.unknown += int(np.count_nonzero(block.tokens == tokenizer.ids.unk))
            mine.bytes += block.bytes
    by_rank = comm.gather_records(mine, "perplexity")
    return Perplexity(**{name: sum(getattr(part, name) for part in by_rank) for name in vars(mine)})


def of_file(
    model: Transformer, tokenizer: Tokenizer, owner: str, path: str, form: TextFormat, comm: Communicator
) -> Perplexity:
    """Of text, or of an HDF5 corpus. `owner` names the model in errors."""
    misfits = Misfits(tokenizer)
    regular = path != "-" and os.path.isfile(path)

    def blocks() -> Iterator[Encoded]:
        if is_hdf5(path):
            yield from read_hdf5(path, tokenizer, owner, comm.rank, comm.size)
        elif regular or comm.rank == 0:  # a pipe can have one reader only
            step = comm.size if regular else 1
            for chunk in chunks(islice(read_records(path, form), comm.rank, None, step)):
                misfits.add_sample(chunk)
                yield tokenizer.encode_all(chunk, form.keep_empty)

    total = measure(model, tokenizer, map(misfits.add, blocks()), comm)
    if not total.sentences:
        raise shared(no_sentences(display_name(path)))
    misfits.words = total.words
    misfits.unknown = total.unknown
    by_rank = comm.gather_json([misfits.literal, misfits.lost], "misfits")
    misfits.literal = sum(literal for literal, _ in by_rank)
    misfits.lost = sum((Counter(lost) for _, lost in by_rank), Counter())
    if comm.rank == 0:
        misfits.warn(display_name(path))
    return total
