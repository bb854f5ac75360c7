"""Tuning a decoder's weights in a few decodings, as in minimum error rate training (Och, 2003).

Each decoding adds its n-best lists to a pool, on which trying weights needs no search. The errors are those expected
under a soft choice (Smith and Eisner, 2006), since the plain count of a small dev set is mostly noise near its minimum.
"""

import logging
import math
import random
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hvdlm.common.lengths import starts_of
from hvdlm.speech.decoding.segments import Candidate
from hvdlm.speech.error_rates import ErrorCounts
from hvdlm.speech.nbest import Hypothesis, NBest
from hvdlm.speech.rescoring import Weights, tune

log = logging.getLogger(__name__)

Lists = Mapping[str, Sequence[Candidate]]
CountErrors = Callable[[NBest], ErrorCounts]

FIRST_GUESS = 0.6, 1.0
LIST_SIZE = 50
#: Two weights need no more.
_MOST_UTTERANCES = 1000
_MOST_ROUNDS = 5
#: The pool lacks the hypotheses that a far larger weight would wrongly prefer.
_MOST_GROWTH = 2.1
#: In nats.
_TEMPERATURE = 1.0


def sample_of(names: Sequence[str]) -> list[str]:
    if len(names) <= _MOST_UTTERANCES:
        return list(names)
    log.info("Tuning on %s of the %s utterances", f"{_MOST_UTTERANCES:,}", f"{len(names):,}")
    return random.Random(0).sample(names, _MOST_UTTERANCES)


def as_nbest(lists: Lists, weights: Weights) -> NBest:
    return {name: [Hypothesis(each.total(*weights), each.text) for each in found] for name, found in lists.items()}


def tuned(decode: Callable[[Weights], Lists], count_errors: CountErrors, given: Sequence[float | None]) -> Weights:
    """The model's weight and the word bonus, for those of `given` that are None. They are the best that it decoded."""
    weights: Weights = [guess if value is None else value for guess, value in zip(FIRST_GUESS, given, strict=True)]
    best, fewest = weights, math.inf
    pool: dict[str, dict[str, Candidate]] = {}
    for number in range(_MOST_ROUNDS):
        lists = decode(weights)
        errors = _Risk(lists, count_errors, weights).at(weights)
        log.info("Tuning: the weight %g and the word bonus %g give about %.0f errors", *weights, errors)
        if errors >= fewest and number == 1:  # the first step is the longest, and may have passed over the best
            weights = [(tried + kept) / 2 for tried, kept in zip(weights, best, strict=True)]
            continue
        if errors >= fewest:  # the pool cannot show that a large weight also makes the search lose good hypotheses
            break
        best, fewest = weights, errors
        for name, found in lists.items():
            pool.setdefault(name, {}).update((each.text, each) for each in found)
        risk = _Risk({name: list(known.values()) for name, known in pool.items()}, count_errors, best)
        weights = tune(risk.at, given)
        if list(weights) == list(best):
            break
    return best


class _Risk:
    """The expected errors of lists that were found with the weights `searched`."""

    def __init__(self, lists: Lists, count_errors: CountErrors, searched: Weights) -> None:
        self._features = np.array([each[1:] for found in lists.values() for each in found])
        self._sizes = np.array([len(found) for found in lists.values()])
        self._errors = count_errors(as_nbest(lists, searched)).counts
        self._highest_weight = _MOST_GROWTH * max(searched[0], FIRST_GUESS[0] / 2)

    def at(self, weights: Weights) -> float:
        """Larger weights must not win just by making the choice harder, so the temperature grows with them."""
        if weights[0] > self._highest_weight:
            return math.inf
        starts = starts_of(self._sizes)
        totals = self._features @ [1, *weights] / (_TEMPERATURE * math.hypot(1, weights[0]))
        chances = np.exp(totals - np.maximum.reduceat(totals, starts).repeat(self._sizes))
        return float((np.add.reduceat(chances * self._errors, starts) / np.add.reduceat(chances, starts)).sum())
