"""Perplexity, divided among the ranks of a job."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from hvdlm.cluster.communicator import Communicator, shared
from hvdlm.common.errors import UserError
from hvdlm.data.corpus import Corpus, is_hdf5
from hvdlm.data.hdf5 import open_corpus, read_returnn
from hvdlm.data.passages import require_contexts
from hvdlm.data.writer import no_sentences
from hvdlm.scoring.context import Documents, Line
from hvdlm.scoring.figures import Perplexity
from hvdlm.scoring.scorer import SAMPLE_LINES, DocumentReader, Scorer
from hvdlm.scoring.token_model import Scores
from hvdlm.text.form import case_and_punctuation
from hvdlm.text.formats import TextFormat, read_with_ids
from hvdlm.text.reading import chunks, display_name
from hvdlm.text.tokenizer import Encoded, Tokenizer
from hvdlm.text.units import is_unspaced
from hvdlm.text.unknowns import Coverage

log = logging.getLogger(__name__)

#: Characters that are scored at a time, which bounds the memory.
_CHUNK = 1 << 19
_TOKENS_IN_A_TURN = 1 << 14


@dataclass(frozen=True)
class _Text:
    """A file that is ready to be scored."""

    reader: DocumentReader
    sample: Sequence[str]
    #: This rank's share.
    scored: Iterable[tuple[Encoded, Scores]]


def add_up(
    scored: Iterable[tuple[Encoded, Scores]], comm: Communicator, tokenizer: Tokenizer, sample: Sequence[str]
) -> Perplexity:
    """Sum this rank's scored blocks, and return the total over all ranks. `sample` is some of the whole text."""
    as_read = [" ".join(tokenizer.words(text)) for text in sample]
    counts_characters = is_unspaced(as_read)
    mine = Perplexity(scored_as=case_and_punctuation(as_read))
    with comm.together():
        for block, scores in scored:
            mine.nll -= float(scores.sum(dtype=np.float64))
            mine.sentences += len(block.lengths)
            mine.words += block.words
            mine.tokens += len(scores)
            mine.unknown += block.unknown
            mine.bytes += block.bytes
            if counts_characters:
                mine.characters += len(tokenizer.decode(block.tokens.tolist()).replace(" ", ""))
    by_rank = comm.gather_records(mine, "perplexity")
    summed = ("sentences", "words", "tokens", "unknown", "bytes", "nll", "characters")
    totals: dict[str, Any] = {name: sum(getattr(part, name) for part in by_rank) for name in summed}
    return replace(by_rank[0], **totals)


def of_file(
    scorer: Scorer, path: str, form: TextFormat, comm: Communicator, documents: Documents | None = None
) -> Perplexity:
    """Measure perplexity on a text file or an HDF5 corpus."""
    documents, name = documents or Documents(), display_name(path)
    with comm.together():
        is_text = not is_hdf5(path)
        if is_text:
            text = _open_text(scorer, path, form, comm, documents)
        else:
            text = _open_hdf5(scorer, path, comm, documents.depth)
    reader, scorer = text.reader, text.reader.scorer
    coverage = Coverage(scorer.tokenizer, recased=scorer.recased)
    if is_text:
        coverage.add_sample(text.sample)

    def scored() -> Iterator[tuple[Encoded, Scores]]:
        for block, scores in text.scored:
            if scorer.model.closed_vocabulary:
                scores = scores[block.tokens != scorer.tokenizer.ids.unk]
            yield coverage.add(block), scores

    total = add_up(scored(), comm, scorer.tokenizer, text.sample)
    if not total.sentences:
        raise shared(no_sentences(name))
    total.context = bool(reader.with_context)
    by_rank = comm.gather_json([coverage.literal, coverage.lost], "coverage")
    if comm.rank == 0:
        literal = sum(literal for literal, _ in by_rank)
        lost = sum((Counter[str](lost) for _, lost in by_rank), Counter[str]())
        coverage = replace(coverage, words=total.words, unknown=total.unknown, literal=literal, lost=lost)
        coverage.report(name, can_normalize=False)
        _explain_unknowns(total.unknown, scorer, name)
        if documents.depth is None and reader.with_context:
            log.info(
                "%s: %s of %s sentences are scored after those before them, of which the model reads up to %d "
                "tokens; pass --context 0 to score each alone",
                *(name, f"{reader.with_context:,}", f"{total.sentences:,}", scorer.model.known_context),
            )
    return total


def _explain_unknowns(count: int, scorer: Scorer, name: str) -> None:
    if not count:
        return
    treatment = "are left out of tokens, nll and ppl" if scorer.model.closed_vocabulary else "lower ppl"
    log.info(
        "%s has %s unknown(s), which %s. It therefore has no word_ppl or bits_per_byte, and its ppl is "
        "comparable only among models with the same vocabulary",
        *(name, f"{count:,}", treatment),
    )


def _open_hdf5(scorer: Scorer, path: str, comm: Communicator, depth: int | None) -> _Text:
    """`depth` is the context that the user has asked for."""
    if not scorer.model.reads_ids:
        raise UserError(f"{path} holds token ids, and {scorer.name} can read only text; give the text")
    if corpus := open_corpus(path, scorer.tokenizer, scorer.name):
        if depth and len(corpus) > 1:
            require_contexts([corpus], "--context", "drop --context")
        reader = DocumentReader(scorer.suited_to(corpus.sample), scorer.empty_context(depth))
        return _Text(reader, corpus.sample, of_corpus(reader, corpus, comm))
    if depth:
        raise UserError(f"{path} is RETURNN's HDF, which has no documents for --context; give the text")
    return _open_returnn(scorer, path, comm)


def _open_returnn(scorer: Scorer, path: str, comm: Communicator) -> _Text:
    tokenizer = scorer.tokenizer

    def texts(block: Encoded) -> list[str]:
        return [tokenizer.decode(ids) for ids in block.sentences()]

    blocks = read_returnn(path, tokenizer, scorer.name)
    head = list(islice(blocks, 1))
    sample = texts(head[0]) if head else []
    scorer = scorer.suited_to(sample)
    scored = (
        scorer.scored(texts(block)) if scorer.recased else (block, scorer.model.log_probs(block.tokens, block.lengths))
        for block in islice(chain(head, blocks), comm.rank, None, comm.size)
    )
    return _Text(DocumentReader(scorer, scorer.empty_context(0)), sample, scored)


def of_corpus(reader: DocumentReader, corpus: Corpus, comm: Communicator) -> Iterator[tuple[Encoded, Scores]]:
    """This rank's share. With a context, every rank follows the documents, and they take turns to score."""
    scorer = reader.scorer
    if not reader.has_context or corpus.documents is None:
        for block in corpus.blocks_for(scorer.tokenizer, comm.rank, comm.size):
            yield block, scorer.model.log_probs(block.tokens, block.lengths)
        return
    for index, block in enumerate(corpus.blocks_for(scorer.tokenizer, tokens=_TOKENS_IN_A_TURN)):
        score = reader.of_block(block)
        if index % comm.size == comm.rank:
            yield score()


def _open_text(scorer: Scorer, path: str, form: TextFormat, comm: Communicator, documents: Documents) -> _Text:
    empty = scorer.empty_context(documents.depth)
    readers = comm.size if path != "-" and os.path.isfile(path) else 1  # a pipe can have one reader only
    if comm.rank >= readers:
        return _Text(DocumentReader(scorer, empty), [], [])
    records = read_with_ids(path, form, warn=log.debug if comm.rank else log.warning)
    lines = (documents if empty.depth else Documents()).lines(records, form)
    if form.field is not None:
        lines = chain.from_iterable(map(Line.sentences, lines))
    head = next(chunks(islice(lines, SAMPLE_LINES), _CHUNK, Line.size), [])
    sample = [line.text for line in head]
    reader = DocumentReader(scorer.suited_to(sample), empty)
    return _Text(reader, sample, _of_lines(reader, chain(head, lines), form.keep_empty, comm.rank, readers))


def _of_lines(
    reader: DocumentReader, lines: Iterable[Line], keep_empty: bool, rank: int, readers: int
) -> Iterator[tuple[Encoded, Scores]]:
    if not reader.has_context:
        lines = islice(lines, rank, None, readers)
    sentences = (line for line in lines if keep_empty or reader.scorer.tokenizer.words(line.text))
    size, turns = (4 * _TOKENS_IN_A_TURN, readers) if reader.has_context else (_CHUNK, 1)
    for index, chunk in enumerate(chunks(sentences, size, Line.size)):
        score = reader.of_lines(chunk)
        if index % turns == rank % turns:
            yield score()
