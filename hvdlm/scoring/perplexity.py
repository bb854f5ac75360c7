"""Perplexity, divided among the ranks of a job."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from hvdlm.cluster.communicator import Communicator, shared
from hvdlm.data.corpus import is_hdf5
from hvdlm.data.hdf5 import read_hdf5
from hvdlm.data.writer import no_sentences
from hvdlm.errors import UserError
from hvdlm.scoring.context import Documents, size_with_context
from hvdlm.scoring.scorer import Context, Scorer, Scores
from hvdlm.text.formats import TextFormat, read_records, read_with_ids
from hvdlm.text.reading import chunks, display_name
from hvdlm.text.tokenizer import Encoded
from hvdlm.text.unknowns import Coverage

log = logging.getLogger(__name__)

#: Characters that are scored at a time, which bounds the memory.
_CHUNK = 1 << 19


def exp(nats: float) -> float:
    return math.inf if nats > 700 else math.exp(nats)


@dataclass
class Perplexity:
    """`tokens` and the divisor of `word_ppl` both count one end symbol per sentence. `nll` is in nats.

    `word_ppl` and `bits_per_byte` are comparable across tokenizers. They are None if the text has unknown tokens,
    since the model then predicts only `<unk>` and not the word itself.
    """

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
    def word_ppl(self) -> float | None:
        return None if self.unknown else exp(self.nll / (self.words + self.sentences))

    @property
    def bits_per_byte(self) -> float | None:
        return None if self.unknown else self.nll / math.log(2) / self.bytes

    def as_dict(self) -> dict[str, Any]:
        names = ("sentences", "words", "tokens", "unknown", "nll", "ppl", "word_ppl", "bits_per_byte")
        return {name: getattr(self, name) for name in names}


def add_up(scored: Iterable[tuple[Encoded, Scores]], comm: Communicator) -> Perplexity:
    """Sum this rank's scored blocks, and return the total over all ranks."""
    mine = Perplexity()
    with comm.together():
        for block, scores in scored:
            mine.nll -= float(scores.sum(dtype=np.float64))
            mine.sentences += len(block.lengths)
            mine.words += block.words
            mine.tokens += len(scores)
            mine.unknown += block.unknown
            mine.bytes += block.bytes
    by_rank = comm.gather_records(mine, "perplexity")
    return Perplexity(**{name: sum(getattr(part, name) for part in by_rank) for name in vars(mine)})


def of_file(
    scorer: Scorer, path: str, form: TextFormat, comm: Communicator, documents: Documents | None = None
) -> Perplexity:
    """Measure perplexity on a text file or an HDF5 corpus."""
    coverage = Coverage(scorer.tokenizer)
    documents, name = documents or Documents(), display_name(path)

    def scored() -> Iterator[tuple[Encoded, Scores]]:
        if is_hdf5(path):
            yield from _of_corpus(scorer, path, comm, documents)
            return
        for texts, contexts in _share_of_text(scorer, path, form, comm, documents):
            block, scores = scorer.scored(texts, contexts)
            coverage.add_sample(texts)
            if scorer.closed_vocabulary:
                scores = scores[block.tokens != scorer.tokenizer.ids.unk]
            yield coverage.add(block), scores

    total = add_up(scored(), comm)
    if not total.sentences:
        raise shared(no_sentences(name))
    by_rank = comm.gather_json([coverage.literal, coverage.lost], "coverage")
    if comm.rank == 0:
        literal = sum(literal for literal, _ in by_rank)
        lost = sum((Counter[str](lost) for _, lost in by_rank), Counter[str]())
        replace(coverage, words=total.words, unknown=total.unknown, literal=literal, lost=lost).report(name)
        _explain_unknowns(total.unknown, scorer, name)
    return total


def _explain_unknowns(count: int, scorer: Scorer, name: str) -> None:
    if not count:
        return
    treatment = "are left out of tokens, nll and ppl" if scorer.closed_vocabulary else "lower ppl"
    log.info(
        "%s has %s unknown(s), which %s. It therefore has no word_ppl or bits_per_byte, and its ppl is "
        "comparable only among models with the same vocabulary",
        *(name, f"{count:,}", treatment),
    )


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
    sentences = (entry for entry in mine if form.keep_empty or scorer.tokenizer.words(entry[1]))
    for chunk in chunks(sentences, _CHUNK, size_with_context):
        _, texts, contexts = zip(*chunk, strict=True)
        yield texts, contexts
