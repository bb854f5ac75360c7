"""From text files to a corpus: the tokenizer's training, and encoding on several cores."""

import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from hvdlm import files
from hvdlm.data.corpus import is_hdf5
from hvdlm.data.hdf5 import read_hdf5
from hvdlm.data.writer import Statistics, no_sentences, write_corpus
from hvdlm.errors import UserError, describe
from hvdlm.text import sentencepieces
from hvdlm.text.reading import TextFormat, chunks, clean, display_name, read_records
from hvdlm.text.sampling import uniform_sample
from hvdlm.text.tokenizer import Encoded, Tokenizer
from hvdlm.text.unknowns import warn_of_unknowns
from hvdlm.text.vocabularies import frequency_list

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """A tokenizer yet to be trained."""

    model_type: str = "bpe"
    vocab_size: int = 8000


def dump(
    paths: Sequence[str],
    output: Path,
    tokenizer: Tokenizer | Recipe,
    form: TextFormat,
    workers: int = 1,
    owner: str = "the tokenizer",
) -> tuple[Statistics, Tokenizer]:
    """Write the corpus. Its bytes do not depend on `workers`. `owner` is where a given tokenizer came from."""
    for path in paths:
        if path != "-" and (not os.path.exists(path) or os.path.isdir(path)):
            raise UserError(f"{path} is not a file; check the path (for a directory, name its files: DIR/*.txt)")
    files.prepare_output(output, replace=True)
    source = ", ".join(map(display_name, paths))
    with ExitStack() as stack:
        inputs = [(path, form) for path in paths]
        if isinstance(tokenizer, Recipe):
            if hdf5 := next(filter(is_hdf5, paths), None):
                raise UserError(f"{hdf5} holds token ids, not text; name the tokenizer that made it with --tokenizer")
            inputs = [(path, form) if os.path.isfile(path) else _spool(path, form, output, stack) for path in paths]
            text = chain.from_iterable(_read(path, form, "sampling") for path, form in inputs)
            tokenizer = _train(text, tokenizer, source)
        encoder = _Encoder(tokenizer, workers, stack)
        blocks = chain.from_iterable(
            read_hdf5(path, tokenizer, owner) if is_hdf5(path) else encoder(_read(path, form, "encoding"))
            for path, form in inputs
        )
        try:
            totals = write_corpus(output, blocks, tokenizer, source)
        except OSError as error:
            raise UserError(f"cannot write {output}: {describe(error)}; free some space there") from error
    warn_of_unknowns(source, totals.unknown, totals.words, tokenizer, encoder.sample)
    return totals, tokenizer


def _read(path: str, form: TextFormat, action: str) -> Iterator[list[str]]:
    size = os.path.getsize(path) if os.path.isfile(path) else None
    name, last_note = f"{action} {Path(display_name(path)).name}", time.monotonic()
    with tqdm(desc=name, total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar:

        def progress(done: int) -> None:
            nonlocal last_note
            bar.update(done - bar.n)
            if bar.disable and size and time.monotonic() - last_note > 30:
                log.info("%s: %d%%", name, 100 * done // size)
                last_note = time.monotonic()

        for chunk in chunks(read_records(path, form, progress)):
            if not size:
                bar.update(sum(map(len, chunk)))
            yield chunk


def _spool(path: str, form: TextFormat, output: Path, stack: ExitStack) -> tuple[str, TextFormat]:
    """A pipe can be read once, and training a tokenizer needs two passes."""
    spool = stack.enter_context(
        tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=output.parent, prefix=".", suffix=files.PARTIAL)  # noqa: SIM115
    )
    for chunk in _read(path, form, "reading"):
        spool.writelines(f" {' '.join(record.split())}\n" for record in chunk)
    spool.flush()
    return spool.name, TextFormat(plain=True)


def _train(text: Iterable[list[str]], recipe: Recipe, source: str) -> Tokenizer:
    if recipe.model_type == "word":
        return frequency_list((clean(record) for chunk in text for record in chunk), recipe.vocab_size)
    if not (sample := uniform_sample(text)):
        raise no_sentences(source)
    log.info("Training a %s tokenizer on %s sentences", recipe.model_type, f"{len(sample):,}")
    return sentencepieces.train(sample, recipe.model_type, recipe.vocab_size)


class _Encoder:
    """Encodes chunks in order, with only a few in flight."""

    def __init__(self, tokenizer: Tokenizer, workers: int, stack: ExitStack) -> None:
        self.tokenizer, self.window = tokenizer, 2 * workers
        self.sample: list[str] = []
        self.pool = None
        if workers > 1:
            # Forked, so that workers inherit the tokenizer and need no imports.
            context = multiprocessing.get_context("fork")
            self.pool = ProcessPoolExecutor(workers, context, _start_worker, (tokenizer, os.getpid()))
            stack.callback(self.pool.shutdown, cancel_futures=True)

    def __call__(self, text: Iterable[list[str]]) -> Iterator[Encoded]:
        pending: deque[Future[Encoded]] = deque()
        for chunk in text:
            self.sample = self.sample or chunk
            if not self.pool:
                yield self.tokenizer.encode_all(chunk)
                continue
            pending.append(self.pool.submit(_encode_in_worker, chunk))
            if len(pending) >= self.window:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


_worker_tokenizer: Tokenizer


def _start_worker(tokenizer: Tokenizer, parent: int) -> None:
    global _worker_tokenizer
    _worker_tokenizer = tokenizer
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _encode_in_worker(chunk: list[str]) -> Encoded:
    return _worker_tokenizer.encode_all(chunk)
