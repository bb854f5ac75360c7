"""The stored counts: a tree of contexts, as flat arrays in a folder. docs/architecture.md describes the format.

A context's depth is its number of tokens. Its children have one more, older token, so the path from the root holds all
the contexts that a model backs off through. The end symbol stands for the sentence's start, where contexts stop. Each
context lists its followers: the tokens that came after it, with Kneser-Ney's adjusted counts.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_EXACT_BELOW, _CODES = 64, 256
#: The count that each code stands for. Large counts are rounded by up to 5%, which costs 0.04% of their likelihood.
COUNT_OF_CODE = np.r_[np.arange(_EXACT_BELOW), np.geomspace(_EXACT_BELOW, 2.0**32, _CODES - _EXACT_BELOW).round()]
_BETWEEN_CODES = (COUNT_OF_CODE[:-1] + COUNT_OF_CODE[1:]) / 2


def codes_of(counts: Array) -> NDArray[np.uint8]:
    codes = counts.astype(np.uint8)
    large = np.flatnonzero(counts >= _EXACT_BELOW)
    codes[large] = np.searchsorted(_BETWEEN_CODES, counts[large])
    return codes


class Level(NamedTuple):
    """The contexts of one depth, sorted by their parents and then by their oldest tokens."""

    oldest: Array
    #: Context i has the children `first_child[i]` to `first_child[i + 1]` in the next level. The last level has none.
    first_child: Array
    #: Likewise for its followers, which are sorted by id.
    first_follower: Array
    followers: Array
    codes: Array


def array_types(vocab_size: int, tokens: int) -> dict[str, str]:
    token = "<u2" if vocab_size <= 1 << 16 else "<u4"
    offset = "<u4" if tokens + vocab_size < 1 << 32 else "<i8"
    return {"oldest": token, "first_child": offset, "first_follower": offset, "followers": token, "codes": "u1"}


@dataclass(frozen=True)
class Header:
    """What a reader needs beside the arrays."""

    order: int
    vocab_size: int
    eos: int
    tokens: int
    ngrams: int
    #: For each depth, what is taken from a count of 1, of 2, and of 3 or more.
    discounts: Sequence[Sequence[float]]
    #: Contexts of two or more tokens that occurred less often were dropped.
    cutoff: int
    types: Mapping[str, str]


def mapped_levels(folder: Path, header: Header) -> list[Level]:
    def mapped(depth: int, name: str) -> Array:
        path, dtype = folder / f"{depth}.{name}", header.types[name]
        return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.frombuffer(b"", dtype)

    return [Level(*(mapped(depth, name) for name in Level._fields)) for depth in range(header.order)]


class Contexts(NamedTuple):
    """Neighbours in a level, with the sizes of their lists in the place of offsets."""

    oldest: Array
    child_counts: Array
    follower_counts: Array
    followers: Array
    codes: Array


class LevelWriter:
    def __init__(self, folder: Path, depth: int, types: Mapping[str, str], stack: ExitStack) -> None:
        self._types = types
        self._files = {name: stack.enter_context((folder / f"{depth}.{name}").open("wb")) for name in Level._fields}
        self._children = self.ngrams = 0
        self._write(first_child=np.zeros(1), first_follower=np.zeros(1))

    def append(self, contexts: Contexts) -> None:
        self._write(
            oldest=contexts.oldest,
            first_child=self._children + contexts.child_counts.cumsum(),
            first_follower=self.ngrams + contexts.follower_counts.cumsum(),
            followers=contexts.followers,
            codes=contexts.codes,
        )
        self._children += int(contexts.child_counts.sum())
        self.ngrams += int(contexts.follower_counts.sum())

    def _write(self, **arrays: Array) -> None:
        for name, values in arrays.items():
            self._files[name].write(np.ascontiguousarray(values, self._types[name]).data)
