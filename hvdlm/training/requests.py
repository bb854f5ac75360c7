"""Reasons to pause or end training that one rank notices, and all must act on at the same step."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from types import FrameType


class Request(Enum):
    CHECKPOINT = "checkpoint"
    SAVE_FAILED = "save_failed"
    STOP_FILE = "stop_file"
    SIGNAL = "signal"
    TIME = "time_limit"


STOPS = (Request.STOP_FILE, Request.SIGNAL, Request.TIME)


class Signals:
    """Turns SIGTERM, SIGINT and SIGUSR1 into a flag. A second SIGINT leaves at once."""

    def __init__(self, leave: Callable[[], object] = lambda: None) -> None:
        self._leave = leave
        self.received: list[int] = []
        #: Signals that go from caught straight to ignored, with no moment in which they would kill.
        self.ignored_afterwards: set[signal.Signals] = set()

    @contextmanager
    def caught(self, *numbers: signal.Signals) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            numbers = ()  # only the main thread may set handlers
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                after = signal.SIG_IGN if number in self.ignored_afterwards else handler
                signal.signal(number, after or signal.SIG_DFL)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if number in self.received:
                self._leave()
                raise KeyboardInterrupt
            os.write(2, b"\nStopping after a checkpoint; press Ctrl-C again to leave at once\n")
        self.received.append(number)


def deadline(max_minutes: float | None, started: float, env: Mapping[str, str]) -> float | None:
    """When the job must have left, as a Unix time."""
    limits = [started + 60 * max_minutes] if max_minutes else []
    if (end := env.get("SLURM_JOB_END_TIME", "")).isdecimal() and int(end):
        limits.append(int(end) - min(60.0, max(0.0, int(end) - started) / 10))  # time for the script to requeue
    return min(limits, default=None)


class Watch:
    """The clock and the STOP file, which only rank 0 looks at."""

    def __init__(self, stop_file: Path, every_minutes: float | None, end: float | None) -> None:
        self.stop_file, self._every, self._end = stop_file, every_minutes, end
        self._looked = self._saved = time.time()
        self._gaps: deque[float] = deque([0.0], maxlen=20)
        self._longest_gap = self._looked_for_file = 0.0
        self._stop_file_seen = False

    def saved(self) -> None:
        self._saved = time.time()

    def requests(self, save_seconds: float) -> set[Request]:
        now = time.time()
        # The longest gap includes an evaluation, which may come again before the next look.
        self._gaps.append(now - self._looked)
        self._looked, self._longest_gap = now, max(self._longest_gap, self._gaps[-1])
        if now - self._looked_for_file > 0.2:  # a network disk is slow to answer
            self._looked_for_file, self._stop_file_seen = now, self.stop_file.exists()
        reserve = self._longest_gap + 2 * sorted(self._gaps)[len(self._gaps) // 2] + 2 * save_seconds + 1
        wishes = {
            Request.STOP_FILE: self._stop_file_seen,
            Request.TIME: self._end is not None and now + reserve > self._end,
            Request.CHECKPOINT: self._every is not None and now - self._saved > 60 * self._every,
        }
        return {request for request, wished in wishes.items() if wished}
