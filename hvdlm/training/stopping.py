"""When to pause or end: what one rank wishes, and what all then decide."""

import time
from collections import deque
from collections.abc import Collection, Mapping
from enum import Enum
from statistics import median_high

from hvdlm.runs.directory import RunDirectory
from hvdlm.sync.news import Request
from hvdlm.training.signals import Signals


class Ending(Enum):
    """The values are those of `--status-file`."""

    FINISHED = "finished"
    STOP_FILE = "stop_file"
    SIGNAL = "signal"
    TIME = "time_limit"
    STEP_LIMIT = "step_limit"


def ending_of(requests: Collection[Request], finished: bool, at_step_limit: bool) -> Ending | None:
    reasons = {
        Ending.FINISHED: finished,
        Ending.STOP_FILE: Request.STOP_FILE in requests,
        Ending.SIGNAL: Request.SIGNAL in requests,
        Ending.TIME: Request.TIME in requests,
        Ending.STEP_LIMIT: at_step_limit,
    }
    return next((ending for ending, holds in reasons.items() if holds), None)


def deadline(max_minutes: float | None, started: float, env: Mapping[str, str]) -> float | None:
    """When the job must have left, as a Unix time."""
    limits = [started + 60 * max_minutes] if max_minutes else []
    slurm = env.get("SLURM_JOB_END_TIME", "")
    if slurm.isdecimal() and int(slurm):
        to_requeue = min(60.0, max(0.0, int(slurm) - started) / 10)
        limits.append(int(slurm) - to_requeue)
    return min(limits, default=None)


class Watch:
    """Every rank watches for signals. The one that keeps the run directory also watches that, and the clock."""

    def __init__(self, signals: Signals, run_dir: RunDirectory | None, end: float | None) -> None:
        self._signals = signals
        self._run_dir = run_dir
        self._end = end
        self._looked: float | None = None
        self._gaps: deque[float] = deque([0.0], maxlen=20)
        self._longest_gap = 0.0

    def wishes(self) -> set[Request]:
        wishes = {Request.SIGNAL} if self._signals.received else set()
        if self._run_dir:
            wishes |= self._run_dir.wishes()
            if self._is_late(self._run_dir.save_seconds):
                wishes.add(Request.TIME)
        return wishes

    def _is_late(self, save_seconds: float) -> bool:
        now = time.time()
        self._gaps.append(now - (self._looked or now))
        self._looked = now
        # The longest gap includes an evaluation, which may come again before the next look.
        self._longest_gap = max(self._longest_gap, self._gaps[-1])
        reserve = self._longest_gap + 2 * median_high(self._gaps) + 2 * save_seconds + 1
        return self._end is not None and now + reserve > self._end
