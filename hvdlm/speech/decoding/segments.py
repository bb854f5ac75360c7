"""Long utterances are decoded in segments, which bounds the memory, fills batches, and gives the model sentences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: In frames. That is 40 s of wav2vec2's, and so more than any usual utterance.
_LONGEST = 2000
_SHORTEST = _LONGEST // 8


class Candidate(NamedTuple):
    text: str
    #: The recogniser's log probability, and the language model's.
    acoustic: float
    lm: float
    words: int

    def total(self, lm_weight: float, word_bonus: float) -> float:
        return self.acoustic + lm_weight * self.lm + word_bonus * self.words


def cuts(best: NDArray[np.intp], texts: Sequence[str]) -> list[tuple[int, str]]:
    """From each frame's best unit: each segment's first frame, and what joins it to the one before.

    A cut is in the longest pause between words.
    """
    found = [(0, "")]
    if len(best) <= _LONGEST:
        return found
    spoken = np.flatnonzero(np.array([bool(text.strip()) for text in texts])[best])
    begins, ends = (np.array([text[edge:][:1] == " " for text in texts])[best] for edge in (0, -1))
    before, after = spoken[:-1], spoken[1:]
    spaces = begins.cumsum()
    has_space = (spaces[after] > spaces[before]) | ends[before]
    middles, merits = (before + after + 1) // 2, after - before + len(best) * has_space
    while (start := found[-1][0]) + _LONGEST < len(best):
        low, high = np.searchsorted(middles, [start + _SHORTEST, start + _LONGEST])
        pause = low + int(merits[low:high].argmax()) if low < high else None
        found.append((start + _LONGEST, " ") if pause is None else (int(middles[pause]), " " * int(has_space[pause])))
    return found


def joined(
    segments: Sequence[list[Candidate]], joints: Sequence[str], weights: Sequence[float], most: int
) -> list[Candidate]:
    """From each segment's candidates, the best first: the best whole, and those that differ from it in one segment."""
    if len(segments) == 1:
        return segments[0]
    best = [candidates[0] for candidates in segments]
    changes = [(number, other) for number, candidates in enumerate(segments) for other in candidates[1:]]
    changes.sort(key=lambda change: best[change[0]].total(*weights) - change[1].total(*weights))
    choices = [best, *([*best[:number], other, *best[number + 1 :]] for number, other in changes[: most - 1])]

    def whole(parts: list[Candidate]) -> Candidate:
        texts, acoustic, lm, words = zip(*parts, strict=True)
        text = "".join(joint + text for joint, text in zip(joints, texts, strict=True))
        return Candidate(" ".join(text.split()), sum(acoustic), sum(lm), sum(words))

    return list(map(whole, choices))
