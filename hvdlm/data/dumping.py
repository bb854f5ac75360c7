"""Turning text files into a corpus: training the tokenizer, and encoding on several cores."""

import json
import logging
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, groupby
from pathlib import Path

from hvdlm.common.console import activity, progress_bar
from hvdlm.common.errors import UserError, describe, remedy
from hvdlm.common.outputs import Output
from hvdlm.config.sizing import rules
from hvdlm.data.corpus import is_hdf5
from hvdlm.data.filters import Filters
from hvdlm.data.hdf5 import read_hdf5
from hvdlm.data.workers import Chunk, Workers
from hvdlm.data.writer import Statistics, no_sentences, write_corpus
from hvdlm.text import sentencepieces
from hvdlm.text.documents import DocumentRule
from hvdlm.text.form import Form
from hvdlm.text.formats import Note, TextFormat, read_documents
from hvdlm.text.normalizing import Normalizer
from hvdlm.text.reading import chunks, display_name
from hvdlm.text.sentencepieces import uniform_sample
from hvdlm.text.tokenizer import Encoded, Tokenizer
from hvdlm.text.unknowns import Coverage
from hvdlm.text.vocabularies import frequency_list

log = logging.getLogger(__name__)

_WORDS = 8000


@dataclass(frozen=True)
class _Input:
    path: str
    #: Takes the name of the action, for the progress bar.
    read: Callable[[str], Iterator[Chunk]]


@dataclass(frozen=True)
class Recipe:
    """The settings for training a new tokenizer."""

    model_type: str = "bpe"
    #: None follows the text.
    vocab_size: int | None = None
    normalizer: Normalizer = field(default_factory=Normalizer)


def dump(
    paths: Sequence[str],
    output: Output,
    tokenizer: Tokenizer | Recipe,
    form: TextFormat,
    workers: int = 1,
    owner: str = "the tokenizer",
    dedup: bool = False,
    exclude: Sequence[str] = (),
    rule: DocumentRule | None = None,
) -> tuple[Statistics, Tokenizer]:
    """Write the corpus. Its bytes do not depend on `workers`. `owner` is where a given tokenizer came from."""
    _check_inputs(paths, exclude, trains=isinstance(tokenizer, Recipe), has_filters=dedup or bool(exclude))
    source = ", ".join(map(display_name, paths))
    splitter = tokenizer.normalizer if isinstance(tokenizer, Recipe) else tokenizer
    filters = Filters(splitter.words_of_all, dedup, exclude, form)
    boundaries: list[str] = []
    warn, explain = cache(log.warning), cache(boundaries.append)  # once, though a text may be read twice
    with ExitStack() as stack:
        inputs = [_Input(path, partial(_read, path, form, rule or DocumentRule(), warn, explain)) for path in paths]
        if isinstance(tokenizer, Recipe):
            inputs = [each if os.path.isfile(each.path) else _spool(each, output.path, stack) for each in inputs]
            with closing(Workers(workers, [filters.judge])) as pool:
                tokenizer = _train(filters.apply(_read_all(inputs, "sampling"), pool), tokenizer, source)
            tokenizer = tokenizer.in_form(Form())  # this text sets the form, so it stays as it is
        coverage = Coverage(tokenizer)
        blocks = stack.enter_context(closing(_encode(inputs, coverage, filters, form.keep_empty, workers, owner)))
        try:
            totals = write_corpus(output, _covered(blocks, coverage, source), tokenizer, source)
        except OSError as error:
            raise UserError(f"cannot write {output.path}: {describe(error)}; {remedy(error)}") from error
    if dedup:
        totals.duplicates = filters.duplicates
    totals.excluded = filters.excluded
    totals.boundaries = boundaries + ["where an .h5 stores it"] * any(map(is_hdf5, paths))
    coverage.report(source)
    return totals, tokenizer


def new_tokenizer(texts: Mapping[str, TextFormat], form: Form) -> Tokenizer:
    """The default one for several files, as they are read in one letter case and punctuation."""
    read = (_read(path, layout, DocumentRule(), log.debug, log.debug, "sampling") for path, layout in texts.items())
    return _train(map(form.apply_all, chain.from_iterable(read)), Recipe(), ", ".join(texts)).in_form(form)


def _covered(blocks: Iterable[Encoded], coverage: Coverage, source: str) -> Iterator[Encoded]:
    yield from map(coverage.add, blocks)
    coverage.require_mostly_known(source)


def _check_inputs(paths: Sequence[str], exclude: Sequence[str], trains: bool, has_filters: bool) -> None:
    for path in [*paths, *exclude]:
        if path != "-" and (not os.path.exists(path) or os.path.isdir(path)):
            raise UserError(
                f"{path} is not a file; check the path. For a directory, name its files, as in DIR/*.txt; "
                "write a saved Arrow dataset with its to_parquet first"
            )
    hdf5 = next(filter(is_hdf5, paths), None)
    if hdf5 and trains:
        raise UserError(f"{hdf5} holds token ids, not text; name the tokenizer that made it with --tokenizer")
    if hdf5 and has_filters:
        raise UserError(f"{hdf5} holds token ids, and --dedup and --exclude need text; give the text that made it")


def _encode(
    inputs: Sequence[_Input], coverage: Coverage, filters: Filters, keep_empty: bool, workers: int, owner: str
) -> Generator[Encoded, None, None]:
    tokenizer = coverage.tokenizer
    encode = partial(tokenizer.encode_all, keep_empty=keep_empty, documents=True)
    with closing(Workers(workers, [filters.judge, encode])) as pool:
        for are_ids, group in groupby(inputs, lambda entry: is_hdf5(entry.path)):
            if are_ids:
                yield from chain.from_iterable(_read_ids(entry.path, tokenizer, owner) for entry in group)
                continue
            for chunk, block in pool.map(encode, filters.apply(_read_all(group, "encoding"), pool)):
                coverage.add_sample(chunk)
                yield block


def _read_ids(path: str, tokenizer: Tokenizer, owner: str) -> Iterator[Encoded]:
    """A file that stores no documents is one."""
    for index, block in enumerate(read_hdf5(path, tokenizer, owner)):
        yield block if index or block.starts else replace(block, starts=[0])


def _read_all(inputs: Iterable[_Input], action: str) -> Iterator[Chunk]:
    return chain.from_iterable(each.read(action) for each in inputs)


def _read(path: str, form: TextFormat, rule: DocumentRule, warn: Note, explain: Note, action: str) -> Iterator[Chunk]:
    size = os.path.getsize(path) if os.path.isfile(path) else None
    shown = 0
    with progress_bar(f"{action} {Path(display_name(path)).name}", size, "B") as advance:

        def progress(done: int) -> None:
            nonlocal shown
            advance(done - shown)
            shown = done

        for chunk in chunks(read_documents(path, form, rule, progress, warn, explain)):
            if not size:
                advance(sum(map(len, chunk)))
            yield chunk


def _spool(source: _Input, output: Path, stack: ExitStack) -> _Input:
    """Copy a pipe to a temporary file, since training a tokenizer needs a second pass over the text."""
    spool = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", dir=output.parent))  # noqa: SIM115
    spool.writelines(json.dumps(chunk, ensure_ascii=False) + "\n" for chunk in source.read("reading"))

    def read(action: str) -> Iterator[Chunk]:
        spool.seek(0)
        return map(json.loads, spool)

    return _Input(source.path, read)


def _train(text: Iterable[Chunk], recipe: Recipe, source: str) -> Tokenizer:
    if recipe.model_type == "word":
        sentences = chain.from_iterable(map(recipe.normalizer.words_of_all, text))
        words = frequency_list(sentences, recipe.vocab_size or _WORDS)
        return words.normalizing(recipe.normalizer)
    sample = uniform_sample(text, normalizer=recipe.normalizer)
    if not sample.sentences:
        raise no_sentences(source)
    size = recipe.vocab_size or rules.vocab_size(sample.text_bytes, sample.alphabet)
    log.info(
        f"Training a {recipe.model_type} tokenizer of up to {size:,} pieces on {len(sample.sentences):,} sentences"
    )
    with activity("training the tokenizer"):
        return sentencepieces.train(sample.sentences, recipe.model_type, size).normalizing(recipe.normalizer)
