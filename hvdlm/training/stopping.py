"""When to pause or end: what one rank wishes, and what all then decide."""

import math
import time
from collections import deque
from collections.abc import Collection, Mapping
from enum import Enum
from statistics import median_high

from hvdlm.cluster.connect import Cluster
from hvdlm.config import Config
from hvdlm.runs.directory import RunDirectory
from hvdlm.runs.state import RunState
from hvdlm.sync.news import Request
from hvdlm.training.signals import Signals


class Ending(Enum):
    """The first five are the words of `--status-file`."""

    FINISHED = "finished"
    STOP_FILE = "stop_file"
    SIGNAL = "signal"
    TIME = "time_limit"
    STEP_LIMIT = "step_limit"
    #: The hosts change. This rank joins the new group, or leaves the run to the ranks that the launcher has next.
    REGROUP = "regroup"
    HAND_OVER = "hand_over"


def ending_of(requests: Collection[Request], state: RunState, config: Config) -> Ending | None:
    reasons = {
        Ending.FINISHED: state.is_finished(config),
        Ending.STOP_FILE: Request.STOP_FILE in requests,
        Ending.SIGNAL: Request.SIGNAL in requests,
        Ending.TIME: Request.TIME in requests,
        Ending.STEP_LIMIT: state.step >= (config.train.stop_after_steps or math.inf),
        Ending.REGROUP: Request.REGROUP in requests,
    }
    return next((ending for ending, holds in reasons.items() if holds), None)


def meaning_of_signal(signals: Signals, cluster: Cluster) -> Ending:
    """An elastic job outlives a host that is told to leave. All ranks call it."""
    if not cluster.elastic:
        return Ending.SIGNAL
    leaving = signals.told_to_leave
    all_leave = all(cluster.comm.gather_json(leaving, "leaving"))
    if any(cluster.comm.gather_json(signals.told_to_stop, "stopping")) or all_leave:
        return Ending.SIGNAL
    return Ending.REGROUP if cluster.regroups and not leaving else Ending.HAND_OVER


def deadline(max_minutes: float | None, started: float, env: Mapping[str, str]) -> float | None:
    """When the job must have left, as a Unix time."""
    limits = [started + 60 * max_minutes] if max_minutes else []
    slurm = env.get("SLURM_JOB_END_TIME", "")
    if slurm.isdecimal() and int(slurm):
        to_requeue = min(60.0, max(0.0, int(slurm) - started) / 10)
        limits.append(int(slurm) - to_requeue)
    return min(limits, default=None)


class Watch:
    """Every rank watches for signals. One that keeps the run directory also watches that, and the clock."""

    def __init__(self, signals: Signals, cluster: Cluster, run_dir: RunDirectory | None, end: float | None) -> None:
        self._signals = signals
        self._comm = cluster.comm
        self._run_dir = run_dir
        self._end = end
        self._looked: float | None = None
        self._gaps: deque[float] = deque([0.0], maxlen=20)
        self._longest_gap = 0.0

    def wishes(self) -> set[Request]:
        wishes = set()
        if self._signals.told_to_leave or self._signals.told_to_stop:
            wishes.add(Request.SIGNAL)
        if self._comm.hosts_changed():
            wishes.add(Request.REGROUP)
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
