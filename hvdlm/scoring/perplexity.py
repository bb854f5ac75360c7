"""Perplexity, divided among the ranks of a job."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from hvdlm.cluster.communicator import Communicator, shared
from hvdlm.data.corpus import is_hdf5
from hvdlm.data.hdf5 import read_hdf5
from hvdlm.data.writer import no_sentences
from hvdlm.errors import UserError
from hvdlm.scoring.context import Documents
from hvdlm.scoring.scorer import Context, Scorer, Scores
from hvdlm.text.formats import TextFormat, read_records, read_with_ids
from hvdlm.text.reading import display_name
from hvdlm.text.tokenizer import Encoded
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


def add_up(scored: Iterable[tuple[Encoded, Scores]], unk: int | None, comm: Communicator) -> Perplexity:
    """From this rank's blocks, the total over all ranks."""
    mine = Perplexity()
    with comm.together():
        for block, scores in scored:
            mine.nll -= float(scores.sum(dtype=np.float64))
            mine.sentences += len(block.lengths)
            mine.words += block.words
            mine.tokens += len(block.tokens)
            mine.unknown += int(np.count_nonzero(block.tokens == unk))
            mine.bytes += block.bytes
    by_rank = comm.gather_records(mine, "perplexity")
    return Perplexity(**{name: sum(getattr(part, name) for part in by_rank) for name in vars(mine)})


def of_file(
    scorer: Scorer, path: str, form: TextFormat, comm: Communicator, documents: Documents | None = None
) -> Perplexity:
    """Of text, or of an HDF5 corpus."""
    misfits = Misfits(scorer.tokenizer)
    documents = documents or Documents()

    def scored() -> Iterator[tuple[Encoded, Scores]]:
        if is_hdf5(path):
            yield from _of_corpus(scorer, path, comm, documents)
            return
        for texts, contexts in _share_of_text(scorer, path, form, comm, documents):
            block, scores = scorer.scored(texts, contexts)
            misfits.add_sample(texts)
            yield misfits.add(block), scores

    total = add_up(scored(), scorer.tokenizer.ids.unk, comm)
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


def _of_corpus(scorer: Scorer, path: str, comm: Communicator, documents: Documents) -> Iterator[tuple[Encoded, Scores]]:
    if documents.depth or not scorer.reads_context:
        raise UserError(f"{path} holds token ids, and --context and ARPA models need text; give the text")
    for block in read_hdf5(path, scorer.tokenizer, scorer.name, comm.rank, comm.size):
        yield block, scorer.log_probs(block.tokens, block.lengths)


def _share_of_text(
    scorer: Scorer, path: str, form: TextFormat, comm: Communicator, documents: Documents
) -> Iterator[tuple[Sequence[str], Sequence[Context]]]:
    readers = comm.size if path != "-" and os.path.isfile(path) else 1  # a pipe can have one reader only
    if comm.rank >= readers:
        return
    records = read_with_ids(path, form) if form.has_ids else (("", text) for text in read_records(path, form))
    mine = islice(documents.with_contexts(records), comm.rank, None, readers)
    sentences = (entry for entry in mine if form.keep_empty or scorer.tokenizer.normalizer.words(entry[1]))
    while chunk := list(islice(sentences, 4096)):
        _, texts, contexts = zip(*chunk, strict=True)
        yield texts, contexts
