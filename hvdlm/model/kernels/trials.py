"""The trials at the start of a job: a check of each fast path's results, and a timing for CUDA graphs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_WARM_UPS, _REPEATS = 2, 5


@contextmanager
def falling_back(what: str, remedy: str = "") -> Iterator[None]:
    """A failure in the block costs speed, and not the run."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        advice = f". {remedy}" if remedy and not isinstance(error, torch.OutOfMemoryError | ArithmeticError) else ""
        log.warning("%s does not work here, so training goes on without it (%.200s)%s", what, cause, advice)


def require_close(found: Tensor, expected: Tensor, tolerance: float, problem: str) -> None:
    if not (found.float() - expected).norm() <= tolerance * expected.float().norm():
        raise ArithmeticError(problem)


def milliseconds(run: Callable[[], object]) -> float:
    """On a GPU's own clock, which also runs while it waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(_WARM_UPS):
        run()
    torch.cuda.synchronize()  # or the host would begin with a head start
    start.record()
    for _ in range(_REPEATS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / _REPEATS


def is_faster(what: str, with_it: float, without: float, unit: str, margin: float = 1.0) -> bool:
    """Say both times, in milliseconds. The new path must be faster by the factor `margin`."""
    wins = with_it * margin <= without
    verdict = "used" if wins else "not used"
    log.info("%s is %s: %.2f ms per %s with it, and %.2f ms without", what, verdict, with_it, unit, without)
    return wins
