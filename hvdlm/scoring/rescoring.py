"""Choosing among hypotheses by `score + lm_weight * lm + word_bonus * words`, and counting word errors."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from hvdlm.errors import UserError
from hvdlm.scoring.nbest import NBest

log = logging.getLogger(__name__)

# Fine where scores are natural logs of similar size, and coarser out to where acoustic scores are unscaled.
_WEIGHTS = [round(0.05 * i, 2) for i in range(21)] + [1.25, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0]
_BONUSES = sorted([0.25 * i for i in range(-8, 17)] + [-8.0, -4.0, 6.0, 8.0, 12.0], key=abs)


class Rescorer:
    """Holds [utterances, hypotheses] tables, so that trying a weight costs no model call."""

    def __init__(self, nbest: NBest, lm_scores: Sequence[float]) -> None:
        self._nbest = nbest
        counts = np.array([len(hypotheses) for hypotheses in nbest.values()])
        self._real = np.arange(counts.max()) < counts[:, None]
        flat = [hypothesis for hypotheses in nbest.values() for hypothesis in hypotheses]
        self._scores = self._table([hypothesis.score for hypothesis in flat], -np.inf)
        self._words = self._table([len(hypothesis.text.split()) for hypothesis in flat], 0)
        self._lm = self._table(lm_scores, 0)
        if np.count_nonzero(self._scores.argmax(1)) > len(nbest) / 2:
            log.warning("the first rank rarely has the highest score; if the scores are costs, negate them")

    def _table(self, values: Sequence[float], filler: float) -> NDArray[np.float64]:
        table = np.full(self._real.shape, filler, np.float64)
        table[self._real] = values
        return table

    def choose(self, lm_weight: float, word_bonus: float) -> NDArray[np.intp]:
        return (self._scores + lm_weight * self._lm + word_bonus * self._words).argmax(1)

    def texts(self, choice: NDArray[np.intp]) -> dict[str, str]:
        return {name: found[index].text for (name, found), index in zip(self._nbest.items(), choice, strict=True)}

    def error_rates(self, references: Mapping[str, str]) -> NDArray[np.float64]:
        """What each hypothesis adds to the WER, in percent."""
        if not (total := sum(len(text.split()) for text in references.values())):
            raise UserError("the references hold no words; give lines of an id and its words")
        pairs = [(references[name], found.text) for name, hypotheses in self._nbest.items() for found in hypotheses]
        errors = [Levenshtein.distance(right.split(), found.split()) for right, found in pairs]
        folded = sum(Levenshtein.distance(right.lower().split(), found.lower().split()) for right, found in pairs)
        if folded < 0.8 * sum(errors):
            log.warning("the references and the hypotheses differ in letter case, which counts as errors")
        return self._table(errors, np.inf) * (100 / total)

    def tune(
        self, rates: NDArray[np.float64], lm_weight: float | None, word_bonus: float | None
    ) -> tuple[float, float]:
        """The best values for those that are None. Among equals the smallest wins, so a useless model gets 0."""
        weights = _WEIGHTS if lm_weight is None else [lm_weight]
        bonuses = _BONUSES if word_bonus is None else [word_bonus]
        grid = [(weight, bonus) for weight in weights for bonus in bonuses]
        return min(grid, key=lambda point: round(wer(rates, self.choose(*point)), 9))


def wer(rates: NDArray[np.float64], choice: NDArray[np.intp]) -> float:
    return float(rates[np.arange(len(rates)), choice].sum())
