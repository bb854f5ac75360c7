"""CTC prefix beam search (Hannun and others, 2014, arXiv:1408.2873), for one stretch of audio.

A search is a generator. It pauses when the model must read something, so that many searches can share one pass.
"""

import heapq
import math
from collections.abc import Generator, Iterator, Sequence
from operator import itemgetter

from hvdlm.speech.decoding.alphabet import BLANK
from hvdlm.speech.decoding.forward import LikelyUnits
from hvdlm.speech.decoding.piece_tree import Node, Unread
from hvdlm.speech.decoding.prefixes import Prefix, Prefixes, Scores, Trail

#: The units that are worth trying in a frame, with their probabilities and the logarithms of those. The best is first.
Frame = list[tuple[int, float, float]]
#: The recogniser's probability of all paths that spell a prefix and end in a unit, up to a common factor.
Beam = dict[tuple[Prefix, int], float]
Search = Generator[list[tuple[Node, Unread]], None, list[tuple[Trail, Scores]]]

#: A prefix is usually reached by a blank and by its last unit.
_PATHS_PER_PREFIX = 2
#: Prefixes that end a word together have the same audio ahead, so a part of the margin does for them. They are also
#: what the model must read.
_WORD_END = 0.6
#: A path with less could underflow in the next frame.
_LEAST = 1e-250


def margin_for(beam: int) -> float:
    """How many nats a hypothesis may be behind the best. A very wide beam raises it, and so becomes exact."""
    return max(12, 2 * math.log2(beam))


def _frames(likely: LikelyUnits, margin: float) -> Iterator[Frame]:
    counts = (likely.log_probs >= likely.log_probs[:, :1] - margin).sum(1)
    for units, log_probs, count in zip(*likely, counts.tolist(), strict=True):
        logs = log_probs[:count].tolist()
        yield list(zip(units[:count].tolist(), map(math.exp, logs), logs, strict=True))


def search(likely: LikelyUnits, texts: Sequence[str], prefixes: Prefixes, width: int) -> Search:
    """`texts` spells the units."""
    beam: Beam = {(prefixes.start(), BLANK): 1.0}
    is_silent = False
    for number, frame in enumerate(_frames(likely, margin_for(width))):
        was_silent, is_silent = is_silent, len(frame) == 1 and frame[0][0] == BLANK
        if is_silent and was_silent:
            continue
        grown = _grown(beam, frame, texts, prefixes, width)
        survivors = _survivors(grown, prefixes, width, number)
        largest = max(survivors.values())
        beam = {path: chance / largest for path, chance in grown.items() if path[0] in survivors and chance > _LEAST}
        if waiting := [prefix for prefix in survivors if prefix.beginning.wanted]:
            yield [path for prefix in waiting for path in prefix.beginning.wanted]
            for prefix in waiting:
                prefixes.judge_again(prefix)

    ends: dict[Prefix, float] = {}
    for (prefix, _), probability in beam.items():
        whole = prefixes.extended(prefix, " ")
        prefixes.settle(whole)
        ends[whole] = ends.get(whole, 0.0) + probability
    return [(end.trail, Scores(math.log(chance) + end.score, end.matches.earned)) for end, chance in ends.items()]


def _grown(beam: Beam, frame: Frame, texts: Sequence[str], prefixes: Prefixes, width: int) -> Beam:
    """Another letter cannot make a prefix likelier, so most extensions are ruled out before they are scored."""
    paths = [(math.log(chance) + prefix.score, prefix, last, chance) for (prefix, last), chance in beam.items()]
    paths.sort(key=itemgetter(0), reverse=True)
    margin, slack = margin_for(width), max(0.0, prefixes.word_bonus)
    grown: Beam = {}
    #: A heap of the best scores so far.
    best, floor = [-math.inf] * (_PATHS_PER_PREFIX * width), -math.inf
    for unit, unit_chance, log_chance in frame:
        text = texts[unit]
        for score, prefix, last, chance in paths:
            score += log_chance
            if score + slack < floor:
                break
            child = prefix
            if text and unit != last:
                if score + slack * (prefix.tail[-1] == " " or len(text) > 1) < floor:
                    continue
                child = prefixes.extended(prefix, text)
                score += child.score - prefix.score
            if score > floor:
                grown[child, unit] = grown.get((child, unit), 0.0) + chance * unit_chance
                heapq.heapreplace(best, score)
                floor = max(floor, best[0], score - margin)
    return grown


def _survivors(grown: Beam, prefixes: Prefixes, width: int, frame: int) -> dict[Prefix, float]:
    """The best prefixes, with their probabilities.

    Of those with one tail and one unfinished hotword, the others become the best one's rivals.
    """
    totals: dict[Prefix, float] = {}
    for (prefix, _), probability in grown.items():
        totals[prefix] = totals.get(prefix, 0.0) + probability
    ranked = [(math.log(probability) + prefix.score, prefix) for prefix, probability in totals.items()]
    ranked.sort(key=itemgetter(0), reverse=True)
    by_tail: dict[tuple[str, str], tuple[float, Prefix]] = {}
    floor, word_end_floor = ranked[0][0] - margin_for(width), -math.inf
    for score, prefix in ranked:
        if score < floor:
            break
        if prefix.tail[-1] == " ":
            if score < word_end_floor:
                continue
            word_end_floor = max(word_end_floor, score - _WORD_END * margin_for(width))
        prefixes.settle(prefix)
        best_score, best = by_tail.setdefault((prefix.tail, prefix.matches.letters), (score, prefix))
        if best is not prefix:
            rivals = best.trail.rivals = best.trail.rivals or {}
            behind = Scores(best_score - score, best.matches.earned - prefix.matches.earned)
            rivals.setdefault(prefix.trail, (frame, behind))
        elif len(by_tail) == width:
            break
    return {prefix: totals[prefix] for _, prefix in by_tail.values()}
