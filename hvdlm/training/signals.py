"""Signals as a flag, which the trainer reads between steps."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import NoReturn

#: These say that this host must leave. SIGINT and SIGUSR1 say that the job must stop.
_LEAVE = {signal.SIGTERM, signal.SIGHUP}


class Signals:
    """A second SIGINT calls `leave`, and raises KeyboardInterrupt."""

    def __init__(self, leave: Callable[[], object] = lambda: None) -> None:
        self._leave = leave
        self._received: set[int] = set()
        self._launcher: int | None = None
        #: Signals that go from caught straight to ignored, with no moment in which they would kill.
        self.ignored_afterwards: set[signal.Signals] = set()

    def watch_parent(self) -> None:
        """For a launcher that, if it is killed, would leave its ranks running."""
        self._launcher = os.getppid()

    @property
    def told_to_leave(self) -> bool:
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return orphaned or bool(self._received & _LEAVE)

    @property
    def told_to_stop(self) -> bool:
        return bool(self._received - _LEAVE)

    def raise_again(self) -> NoReturn:
        """For a script, which must not go on as if the run had finished. Another rank may have had the signal."""
        if signal.SIGINT in self._received or not self._received:
            raise KeyboardInterrupt
        raise SystemExit(128 + min(self._received))

    def caught_while_training(self) -> AbstractContextManager[None]:
        return self.caught(*ending_signals())

    @contextmanager
    def caught(self, *numbers: signal.Signals) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            numbers = ()  # only the main thread may set handlers
        handlers = {number: signal.getsignal(number) for number in numbers}
        for number in numbers:
            signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in handlers.items():
                after = signal.SIG_IGN if number in self.ignored_afterwards else handler
                signal.signal(number, after or signal.SIG_DFL)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if number in self._received:
                self._leave()
                raise KeyboardInterrupt
            with suppress(OSError):  # the same Ctrl-C may have ended the `tee` that reads this
                os.write(2, b"\nStopping after a checkpoint; press Ctrl-C again to leave at once\n")
        self._received.add(number)


def ending_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1] + ([] if under_nohup else [signal.SIGHUP])
