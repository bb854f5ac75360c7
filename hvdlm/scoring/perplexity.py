"""Perplexity, divided among the ranks of a job."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from hvdlm.cluster.communicator import Communicator, shared
from hvdlm.data.corpus import Corpus, is_hdf5
from hvdlm.data.hdf5 import open_corpus
from hvdlm.data.returnn import read_returnn
from hvdlm.data.writer import no_sentences
from hvdlm.errors import UserError
from hvdlm.scoring.documents import Documents, Line
from hvdlm.scoring.reading import Reading
from hvdlm.scoring.scorer import Scorer, Scores
from hvdlm.text.formats import TextFormat, read_records, read_with_ids
from hvdlm.text.reading import chunks, display_name
from hvdlm.text.tokenizer import Encoded
from hvdlm.text.unknowns import Coverage

log = logging.getLogger(__name__)

#: Characters that are scored at a time, which bounds the memory.
_CHUNK = 1 << 19
_TOKENS_IN_A_TURN = 1 << 14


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
    empty = scorer.empty_context(documents.depth)
    reading = Reading(scorer, empty)

    def scored() -> Iterator[tuple[Encoded, Scores]]:
        if is_hdf5(path):
            yield from _of_hdf5(reading, path, comm, is_asked=bool(documents.depth))
            return
        for texts, (block, scores) in _of_text(reading, path, form, comm, documents if empty.depth else Documents()):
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
        if documents.depth is None and reading.with_context:
            log.info(
                "%s: %s of %s sentences are scored after those before them, as the model was trained to with "
                "data.context=%d; pass --context 0 to score each alone",
                *(name, f"{reading.with_context:,}", f"{total.sentences:,}", scorer.known_context),
            )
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


def _of_hdf5(reading: Reading, path: str, comm: Communicator, is_asked: bool) -> Iterator[tuple[Encoded, Scores]]:
    """`is_asked` says whether the user has asked for a context."""
    scorer = reading.scorer
    if not scorer.reads_ids:
        raise UserError(f"{path} holds token ids, and ARPA models need text; give the text")
    if corpus := open_corpus(path, scorer.tokenizer, scorer.name):
        if is_asked and len(corpus.require_documents("--context")) > len(corpus) > 1:
            raise UserError(f"each sentence of {path} is a document of its own, so none has a context; drop --context")
        yield from of_corpus(reading, corpus, comm)
    elif is_asked:
        raise UserError(f"{path} is RETURNN's HDF, which has no documents for --context; give the text")
    else:
        for block in islice(read_returnn(path, scorer.tokenizer, scorer.name), comm.rank, None, comm.size):
            yield block, scorer.log_probs(block.tokens, block.lengths)


def of_corpus(reading: Reading, corpus: Corpus, comm: Communicator) -> Iterator[tuple[Encoded, Scores]]:
    """This rank's share. With a context, every rank follows the documents, and they take turns to score."""
    scorer = reading.scorer
    if not reading.has_context or corpus.documents is None:
        for block in corpus.blocks_for(scorer.tokenizer, comm.rank, comm.size):
            yield block, scorer.log_probs(block.tokens, block.lengths)
        return
    for index, block in enumerate(corpus.blocks_for(scorer.tokenizer, tokens=_TOKENS_IN_A_TURN)):
        score = reading.of_block(block)
        if index % comm.size == comm.rank:
            yield score()


def _of_text(
    reading: Reading, path: str, form: TextFormat, comm: Communicator, documents: Documents
) -> Iterator[tuple[Sequence[str], tuple[Encoded, Scores]]]:
    readers = comm.size if path != "-" and os.path.isfile(path) else 1  # a pipe can have one reader only
    if comm.rank >= readers:
        return
    is_plain = not form.has_ids and form.field is None
    records = (("", text) for text in read_records(path, form)) if is_plain else read_with_ids(path, form)
    lines = documents.lines(records, form)
    if form.field is not None:
        lines = chain.from_iterable(map(Line.sentences, lines))
    if not reading.has_context:
        lines = islice(lines, comm.rank, None, readers)
    sentences = (line for line in lines if form.keep_empty or reading.scorer.tokenizer.words(line.text))
    size, turns = (4 * _TOKENS_IN_A_TURN, readers) if reading.has_context else (_CHUNK, 1)
    for index, chunk in enumerate(chunks(sentences, size, Line.size)):
        score = reading.of_lines(chunk)
        if index % turns == comm.rank % turns:
            yield [line.text for line in chunk], score()
