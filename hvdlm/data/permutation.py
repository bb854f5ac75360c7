"""A keyed shuffle of `range(n)` that is computed, never stored. It is part of the stored format."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6  # four are measurably biased on tiny corpora
_U = np.uint64


def derive(purpose: str, *numbers: int) -> int:
    """A 63-bit key that depends on nothing but its arguments: not on NumPy's or Python's version."""
    digest = hashlib.sha256(":".join([purpose, *map(str, numbers)]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def permute(indices: NDArray[np.int64], n: int, key: int) -> NDArray[np.int64]:
    """Map `indices` through a permutation of `range(n)`: a Feistel network, repeated until the result is below n."""
    half = max(4, ((n - 1).bit_length() + 1) // 2)
    keys = [_U(derive("round", key, number)) for number in range(_ROUNDS)]
    values = _feistel(indices.astype(_U), half, keys)
    outside = np.flatnonzero(values >= n)
    while outside.size:
        values[outside] = _feistel(values[outside], half, keys)
        outside = outside[values[outside] >= n]
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], half: int, keys: list[np.uint64]) -> NDArray[np.uint64]:
    left, right = values >> _U(half), values & _U((1 << half) - 1)
    for key in keys:
        mixed = (right + key) * _U(0xBF58476D1CE4E5B9)  # the multipliers of SplitMix64
        mixed = (mixed ^ (mixed >> _U(29))) * _U(0x94D049BB133111EB)
        left, right = right, left ^ (mixed >> _U(64 - half))
    return (left << _U(half)) | right
