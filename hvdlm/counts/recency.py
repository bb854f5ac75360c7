"""Counts of the document so far: the cache model of Kuhn and De Mori (1990), in which older tokens count less.

A document is short, so each place scans its text, and no table has to be kept or copied when a beam forks.
"""

import numpy as np

from hvdlm.common.jit import compiled
from hvdlm.counts.distributions import Distributions, Places
from hvdlm.counts.tree import Array

#: The most tokens that are looked at.
WINDOW = 4096
#: Contexts of 0, 1 and 2 tokens. Longer ones add under 0.1%.
DEPTHS = 3
#: By its distance from the place, what an occurrence counts. It is a half after 100 tokens.
_FADING = 1 / (1 + np.arange(WINDOW + 1) / 100)
_FIRST_WEIGHT = 0.05


class DocumentCounts(Distributions):
    depths = DEPTHS

    def __init__(self, places: Places, eos: int, vocab_size: int) -> None:
        self._tokens, self._ends = places.tokens, places.ends
        self._starts = np.maximum(places.starts, places.ends - WINDOW)
        self._eos = eos
        #: [depths, places]: the faded occurrences of each context, their number, and its distinct followers.
        self._totals, self._occurrences, self._followers = _contexts(
            self._tokens, self._starts, self._ends, eos, vocab_size
        )

    def weights(self) -> Array:
        return _FIRST_WEIGHT * (self._totals > 0)

    def features(self) -> Array:
        sizes = np.log1p(np.concatenate([self._totals, self._occurrences[1:], self._followers[1:]])) / 2
        return np.concatenate([sizes, self._totals > 0])

    def probabilities(self, targets: Array) -> Array:
        return self._normalised(_counts(self._tokens, self._starts, self._ends, self._eos, targets))

    def add_to(self, out: Array, weights: Array) -> None:
        _add(self._tokens, self._starts, self._ends, self._eos, self._normalised(weights).cumsum(0), out)

    def _normalised(self, values: Array) -> Array:
        return np.divide(values, self._totals, out=np.zeros_like(self._totals), where=self._totals > 0)


@compiled
def _shared_depth(tokens: Array, earlier: int, nearest: int, older: int, eos: int) -> int:
    """How much of a place's context also came before `tokens[earlier]`. A context stops at its sentence's start."""
    if tokens[earlier - 1] != nearest:
        return 0
    return 2 if nearest != eos and tokens[earlier - 2] == older else 1


@compiled
def _contexts(tokens: Array, starts: Array, ends: Array, eos: int, vocab_size: int) -> Array:
    sums = np.zeros((3, DEPTHS, len(ends)))
    seen_at = np.full((DEPTHS, vocab_size), -1, np.int32)
    for i in range(len(ends)):
        end = ends[i]
        nearest, older = tokens[end - 1], tokens[end - 2]
        sums[0, 0, i] = _FADING[1 : end - starts[i] + 1].sum()
        for earlier in range(starts[i], end):
            for depth in range(1, _shared_depth(tokens, earlier, nearest, older, eos) + 1):
                sums[0, depth, i] += _FADING[end - earlier]
                sums[1, depth, i] += 1
                sums[2, depth, i] += seen_at[depth, tokens[earlier]] != i
                seen_at[depth, tokens[earlier]] = i
    return sums


@compiled
def _counts(tokens: Array, starts: Array, ends: Array, eos: int, targets: Array) -> Array:
    counts = np.zeros((DEPTHS, len(ends)))
    for i in range(len(ends)):
        end, target = ends[i], targets[i]
        for earlier in range(starts[i], end):
            if tokens[earlier] == target:
                for depth in range(_shared_depth(tokens, earlier, tokens[end - 1], tokens[end - 2], eos) + 1):
                    counts[depth, i] += _FADING[end - earlier]
    return counts


@compiled
def _add(tokens: Array, starts: Array, ends: Array, eos: int, scales: Array, out: Array) -> None:
    """`scales` is for an occurrence that shares each depth, and so all the lesser ones."""
    for i in range(len(ends)):
        end, row = ends[i], out[i]
        nearest, older = tokens[end - 1], tokens[end - 2]
        for earlier in range(starts[i], end):
            depth = _shared_depth(tokens, earlier, nearest, older, eos)
            row[tokens[earlier]] += scales[depth, i] * _FADING[end - earlier]
