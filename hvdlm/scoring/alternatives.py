"""For a reference with alternatives, choosing the variant that is closest to a hypothesis."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

#: The edit distance from a reference to each prefix of the hypothesis, starting with the empty prefix.
_Distances = NDArray[np.intp]


def closest(spans: Sequence[Sequence[list[str]]], hypothesis: list[str]) -> list[list[str]]:
    """One alternative for each span, such that the edit distance is the smallest. Among equals the shortest wins."""
    units = np.array(hypothesis, dtype=object)
    start = np.arange(len(units) + 1)
    to_end = [start]
    for span in reversed(spans[1:]):
        to_end.append(np.min([_after(to_end[-1], choice[::-1], units[::-1]) for choice in span], axis=0))

    chosen, so_far = [], start
    for span, rest in zip(spans, reversed(to_end), strict=True):
        choices = sorted(span, key=len)
        distances = [_after(so_far, choice, units) for choice in choices]
        best = int(np.argmin([(distance + rest[::-1]).min() for distance in distances]))
        chosen.append(choices[best])
        so_far = distances[best]
    return chosen


def _after(distances: _Distances, reference: list[str], hypothesis: NDArray[np.object_]) -> _Distances:
    """Levenshtein's recurrence, one row for each unit of `reference`."""
    places = np.arange(len(distances))
    for unit in reference:
        row = distances + 1
        row[1:] = np.minimum(row[1:], distances[:-1] + (hypothesis != unit))
        distances = np.minimum.accumulate(row - places) + places  # insertions
    return distances
