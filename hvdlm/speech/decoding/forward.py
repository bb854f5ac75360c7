"""CTC's forward algorithm: the recogniser's probability of a text, over all paths and all splits into its units.

A search only estimates that, since it drops paths, and since its lattice joins parts of different ones.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdlm.common.jit import compiled
from hvdlm.speech.decoding.alphabet import BLANK

#: The log probability of a text that no path spells. It is finite, so that scores can be subtracted.
_IMPOSSIBLE = -1e6
_FEWEST_UNITS = 32


class LikelyUnits(NamedTuple):
    """[frames, units], with each frame's best unit first. A large vocabulary's emissions would take too much memory."""

    units: NDArray[np.int32]
    log_probs: NDArray[np.float32]

    @classmethod
    def of(cls, log_probs: NDArray[np.float32], beam: int) -> "LikelyUnits":
        most = min(max(_FEWEST_UNITS, beam), log_probs.shape[1])
        units = np.argpartition(-log_probs, most - 1, 1)[:, :most]
        units = np.take_along_axis(units, np.argsort(-np.take_along_axis(log_probs, units, 1), 1), 1)
        return cls(units.astype(np.int32), np.take_along_axis(log_probs, units, 1))


class Forward:
    def __init__(self, texts: Sequence[str]) -> None:
        """`texts` spells the units."""
        self._size = len(texts)
        #: The units by what they add to a text. After a space, another space adds nothing.
        self._in_a_word, self._after_a_space = defaultdict[bytes, list[int]](list), defaultdict[bytes, list[int]](list)
        for unit, text in enumerate(texts):
            if spelling := text.encode(errors="surrogateescape"):
                self._in_a_word[spelling].append(unit)
                self._after_a_space[spelling.lstrip(b" ")].append(unit)
        self._longest = max(map(len, self._in_a_word), default=0)

    def log_probs(self, texts: Sequence[str], likely: LikelyUnits) -> list[float]:
        chances = np.exp(likely.log_probs, dtype=np.float64)
        return [_forward(*self._arcs(text), likely.units, chances, self._size) for text in texts]

    def _arcs(self, text: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each unit that can spell a part of the text and a last space, as its start and itself.

        They are sorted by their ends, and the second array has the first arc of each end.
        """
        letters = f"{text} ".lstrip().encode()
        arcs, firsts = [], [0]
        for end in range(len(letters) + 1):
            for start in range(max(0, end - self._longest), end + 1):
                units = self._after_a_space if letters[start - 1 : start] in (b"", b" ") else self._in_a_word
                for unit in units.get(letters[start:end], ()):
                    arcs.append((start, unit))
            firsts.append(len(arcs))
        return np.array(arcs, np.int64).reshape(-1, 2), np.array(firsts)


@compiled
def _forward(
    arcs: NDArray[np.int64],
    firsts: NDArray[np.int64],
    units: NDArray[np.int32],
    chances: NDArray[np.float64],
    size: int,
) -> float:
    """A path's last frame is in an arc, or is a blank at a place in the text. Each frame is scaled to a sum of 1."""
    places = len(firsts) - 1
    in_arc, next_in_arc, in_blank, chance = np.zeros(len(arcs)), np.zeros(len(arcs)), np.zeros(places), np.zeros(size)
    in_blank[0], log_scale, scale = 1.0, 0.0, 1.0
    for frame in range(len(units)):
        for rank in range(units.shape[1]):
            chance[units[frame, rank]] = chances[frame, rank] * scale
        total = 0.0
        for arc in range(len(arcs)):
            start, unit = arcs[arc, 0], arcs[arc, 1]
            before = in_arc[arc] + in_blank[start]
            for other in range(firsts[start], firsts[start + 1]):
                if arcs[other, 1] != unit:
                    before += in_arc[other]
            next_in_arc[arc] = before * chance[unit]
            total += next_in_arc[arc]
        for place in range(places):
            for arc in range(firsts[place], firsts[place + 1]):
                in_blank[place] += in_arc[arc]
            in_blank[place] *= chance[BLANK]
            total += in_blank[place]
        if total < 1e-300:
            return _IMPOSSIBLE
        in_arc, next_in_arc = next_in_arc, in_arc
        log_scale, scale = log_scale - math.log(scale), 1 / total
        for rank in range(units.shape[1]):
            chance[units[frame, rank]] = 0
    first_end = max(0, places - 2)  # the last space may be missing
    whole = in_blank[first_end:].sum() + in_arc[firsts[first_end] :].sum()
    return log_scale + math.log(whole) if whole else _IMPOSSIBLE
