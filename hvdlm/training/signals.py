"""Signals as a flag, which the trainer reads between steps."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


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
