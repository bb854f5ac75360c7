"""An external sort's first half: a corpus's n-grams go to a temporary file, grouped into buckets that fit in memory.

An n-gram is a row of its context, from the nearest token to the oldest, and then its last token. A bucket holds a range
of the rows' first two tokens. So it has whole subtrees of contexts, and the buckets follow each other in sorted order.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, TypeVar

import numpy as np

from hvdlm.counts.tree import Array
from hvdlm.data.corpus import Corpus

Item = TypeVar("Item")
Result = TypeVar("Result")

#: A bucket of so many rows is sorted inside a CPU's cache.
_BUCKET_ROWS = 1 << 18
#: Each bucket takes one read from each chunk, so a very large corpus gets larger buckets.
_MOST_BUCKETS = 2048
_CHUNK_TOKENS = 1 << 21
_SAMPLES_PER_BUCKET = 256


def in_order(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Like `map` on several threads, with only a few results in memory. NumPy lets them run side by side."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def contexts_before(tokens: Array, depth: int, eos: int) -> Array:
    """[tokens, depth] for whole sentences, with the nearest token first. Before a start come end symbols."""
    padded = np.concatenate([np.full(depth, eos, tokens.dtype), tokens])
    contexts = np.empty((depth, len(tokens)), tokens.dtype)
    has_ended = np.zeros(len(tokens), bool)
    for back, column in enumerate(contexts, 1):
        column[:] = padded[depth - back : len(padded) - back]
        np.putmask(column, has_ended, eos)
        has_ended = column == eos
    return contexts.T


class Buckets:
    def __init__(self, corpora: Sequence[Corpus], order: int, dtype: str, file: IO[bytes]) -> None:
        self._corpora, self._order, self._dtype, self._file = corpora, order, np.dtype(dtype), file
        self._eos = corpora[0].tokenizer.ids.eos
        self.rows = sum(len(corpus.tokens) for corpus in corpora)
        self._bounds = self._even_bounds(min(_MOST_BUCKETS, 1 + self.rows // _BUCKET_ROWS))
        #: For each chunk, the row in the file at which each bucket's part begins, and then the chunk's end.
        self._starts: list[Array] = []

    def __len__(self) -> int:
        return len(self._bounds) + 1

    def _rows_of(self, tokens: Array) -> Array:
        return np.column_stack([contexts_before(tokens, self._order - 1, self._eos), tokens])

    def _keys(self, rows: Array) -> Array:
        """The start of a sentence is frequent and has no older token, so its rows are divided by their last one."""
        second = np.where(rows[:, 0] == self._eos, rows[:, -1], rows[:, 1])
        return rows[:, 0].astype(np.int64) << 32 | second

    def _even_bounds(self, count: int) -> Array:
        """The first key of each bucket but the first, from stretches all over the corpora."""
        spacing = max(_SAMPLES_PER_BUCKET, self.rows // (4 * count))
        stretches = [
            corpus.tokens[start : start + _SAMPLES_PER_BUCKET]
            for corpus in self._corpora
            for start in range(0, len(corpus.tokens), spacing)
        ]
        keys = np.sort(self._keys(self._rows_of(np.concatenate(stretches))))
        return np.unique(keys[np.arange(1, count) * len(keys) // count])

    def fill(self, threads: int) -> Iterator[int]:
        """Read the corpora. Yields the number of tokens of each chunk that is done."""
        size = min(_CHUNK_TOKENS, 1 + self.rows // (2 * threads))
        chunks = (block.tokens for corpus in self._corpora for block in corpus.blocks(tokens=size))
        written = 0
        for rows, sizes in in_order(self._grouped, chunks, threads):
            self._file.write(rows.data)
            self._starts.append(written + np.r_[0, sizes.cumsum()])
            written += len(rows)
            yield len(rows)
        self._file.flush()

    def _grouped(self, tokens: Array) -> tuple[Array, Array]:
        rows = np.ascontiguousarray(self._rows_of(tokens.astype(self._dtype)))
        buckets = np.searchsorted(self._bounds, self._keys(rows), "right").astype(np.uint16)
        return rows.take(buckets.argsort(kind="stable"), 0), np.bincount(buckets, minlength=len(self))

    def read(self, bucket: int) -> Array:
        """[rows, order], in no particular order."""
        size = self._order * self._dtype.itemsize
        spans = (starts[bucket : bucket + 2].tolist() for starts in self._starts)
        parts = [os.pread(self._file.fileno(), (end - start) * size, start * size) for start, end in spans]
        return np.frombuffer(b"".join(parts), self._dtype).reshape(-1, self._order)
