"""Confidence intervals for error rates, by Bisani and Ney's bootstrap over utterances."""

import numpy as np
from numpy.typing import NDArray

#: With fewer utterances, resamples of them say little about other speech.
FEWEST_UTTERANCES = 30
_RESAMPLES = 10_000


def bootstrap(before: NDArray[np.int64], after: NDArray[np.int64], units: NDArray[np.int64]) -> dict[str, float | None]:
    """Takes each utterance's errors before and after rescoring, and its length. Rates are in percent."""
    figures: dict[str, float | None] = dict.fromkeys(["wer_low", "wer_high", "p_value"])
    if np.count_nonzero(units) < FEWEST_UTTERANCES:
        return figures
    counts, random = np.stack([before, after, units]), np.random.default_rng(0)
    resamples = (random.integers(len(units), size=len(units)) for _ in range(_RESAMPLES))
    errors_before, errors_after, lengths = np.array([counts.take(drawn, axis=1).sum(1) for drawn in resamples]).T
    rates = 100 * errors_after / np.maximum(lengths, 1)
    if rates.min() < rates.max():  # utterances that are all alike show nothing of the spread
        rate, margin = 100 * after.sum() / units.sum(), 1.96 * rates.std()
        figures.update(wer_low=max(0.0, float(rate - margin)), wer_high=float(rate + margin))
    figures["p_value"] = max(float(np.mean(errors_after >= errors_before)), 1 / _RESAMPLES)
    return figures
