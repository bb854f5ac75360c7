"""How often ids and pairs of ids occur in the training text, judged from stretches all over it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdlm.data.corpus import Corpus, damaged

_STRETCHES = 1024
_BLOCK = 1 << 20


def sample_of(corpora: Sequence[Corpus], weights: Sequence[float], tokens: int) -> NDArray[Any]:
    """Up to about so many tokens, of which each corpus gives its share of an epoch. It is the same on any rank."""
    epoch = sum(weight * len(corpus.tokens) for corpus, weight in zip(corpora, weights, strict=True))
    stretches = []
    for corpus, weight in zip(corpora, weights, strict=True):
        corpus.check_unchanged()
        spacing = math.ceil(len(corpus.tokens) / _STRETCHES)
        length = math.ceil(spacing * min(1, weight * min(1, tokens / epoch)))
        mine = [corpus.tokens[start : start + length] for start in range(0, len(corpus.tokens), spacing)]
        if not all(0 <= stretch.min() <= stretch.max() < corpus.tokenizer.ids.size for stretch in mine):
            raise damaged(corpus.path)
        stretches += mine
    return np.concatenate(stretches)


def id_counts(sample: NDArray[Any], vocab_size: int) -> NDArray[np.int64]:
    blocks = (sample[start : start + _BLOCK] for start in range(0, len(sample), _BLOCK))  # bincount widens its input
    return sum((np.bincount(block, minlength=vocab_size) for block in blocks), np.zeros(vocab_size, np.int64))


def pair_counts(
    sample: NDArray[Any], ids: NDArray[np.int64], vocab_size: int
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The distinct pairs of neighbours, as [2, pairs] places among fewer than 2¹⁶ `ids`, and how often each occurs."""
    other = len(ids)
    place_of = np.full(vocab_size, other, np.uint16)
    place_of[ids] = np.arange(other)
    keys, counts = _distinct(_pair_keys(place_of[sample]))
    pairs = np.stack(np.divmod(keys, 1 << 16))
    are_known = (pairs < other).all(0)
    return pairs[:, are_known].astype(np.int32), counts[are_known]


def _pair_keys(places: NDArray[np.uint16]) -> NDArray[np.uint32]:
    keys = np.left_shift(places[:-1], 16, dtype=np.uint32)
    keys |= places[1:]
    return keys


def _distinct(keys: NDArray[np.uint32]) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
    """As `np.unique` with counts, but it sorts `keys` in place of a copy."""
    keys.sort()
    ends = np.append(np.flatnonzero(keys[1:] != keys[:-1]), len(keys) - 1)
    return keys[ends], np.diff(ends, prepend=-1)
