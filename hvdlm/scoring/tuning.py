"""Searching the weights that give the fewest errors."""

from collections.abc import Callable, Sequence
from itertools import combinations, product

from hvdlm.scoring.rescoring import Weights

# Fine where scores are natural logs of similar size, and coarser out to where acoustic scores are unscaled.
_WEIGHTS = [round(0.05 * i, 2) for i in range(21)] + [1.25, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0]
_SIGNED = sorted(_WEIGHTS + [-weight for weight in _WEIGHTS[1:]], key=abs)
_BONUSES = sorted([0.25 * i for i in range(-8, 17)] + [-8.0, -4.0, 6.0, 8.0, 12.0], key=abs)


def tune(errors: Callable[[Weights], int], given: Sequence[float | None]) -> Weights:
    """Tune the entries of `given` that are None. Ties go to the smallest weight, so a useless model gets 0.

    The grid search covers two values at a time: first each model with the bonus, then all pairs until none improves.
    """
    *models, bonus = range(len(given))
    candidates = [_WEIGHTS, *[_SIGNED] * (len(models) - 1), _BONUSES]
    grids = [grid if value is None else [value] for grid, value in zip(candidates, given, strict=True)]

    def best_over(pair: tuple[int, int], point: Weights) -> Weights:
        axes = [grids[index] if index in pair else [value] for index, value in enumerate(point)]
        return min([point, *product(*axes)], key=errors)

    zeros = [grid[0] for grid in grids]
    point = min((best_over((model, bonus), zeros) for model in models), key=errors)
    while len(models) > 1:
        before = point
        for pair in combinations(range(len(given)), 2):
            point = best_over(pair, point)
        if point is before:
            break
    return point
