"""Text for the terminal: the package's log on standard error, and tables."""

import logging
import os
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from tqdm import tqdm

COLUMNS = 80
#: In seconds. Work that says nothing for longer looks as if it hung.
LONGEST_SILENCE = 8.0

log = logging.getLogger(__name__)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "beside_bar", False):  # the progress bar already shows this
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            say(prefix + record.getMessage())


def say(line: str) -> None:
    """Print to standard error. A closed pipe or terminal must not end a run or change its exit status."""
    try:
        tqdm.write(f"{line}\n", file=sys.stderr, end="")
        sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


@contextmanager
def notes() -> Iterator[None]:
    logger, handler = logging.getLogger("hvdlm"), _Console()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Pulse(logging.Handler):
    """Hears the package's log, and names the innermost activity when that has been silent for too long."""

    def __init__(self) -> None:
        super().__init__()
        self.activities: list[tuple[str, float]] = []
        self._heard = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self._heard = time.monotonic()

    @contextmanager
    def beating(self) -> Iterator[None]:
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(LONGEST_SILENCE / 16):
                now = time.monotonic()
                if now - self._heard > LONGEST_SILENCE:
                    what, began = self.activities[-1]
                    log.info("Still %s (%.0f s so far)", what, now - began)
                    self._heard = now

        self._heard = time.monotonic()
        thread = threading.Thread(target=beat, name="hvdlm-pulse", daemon=True)
        logging.getLogger("hvdlm").addHandler(self)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            logging.getLogger("hvdlm").removeHandler(self)


_pulse = _Pulse()


@contextmanager
def activity(what: str, speaks: bool = True) -> Iterator[None]:
    """Say "Still `what`" after each long silence. Activities nest, and the outermost decides whether any `speaks`."""
    is_outermost = not _pulse.activities
    _pulse.activities.append((what, time.monotonic()))
    try:
        with _pulse.beating() if is_outermost and speaks else nullcontext():
            yield
    finally:
        _pulse.activities.pop()


@contextmanager
def progress_bar(action: str, total: int | None, unit: str, speaks: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the further units done. A terminal gets a bar, and a log a line now and then."""
    done, last_note = 0, time.monotonic()
    with tqdm(
        desc=action, total=total, unit=unit, unit_scale=True, disable=None if speaks else True, leave=False
    ) as bar:

        def advance(units: int) -> None:
            nonlocal done, last_note
            done += units
            bar.update(units)
            if speaks and bar.disable and total and time.monotonic() - last_note > LONGEST_SILENCE:
                log.info("%s: %d%%", action, 100 * done // total)
                last_note = time.monotonic()

        yield advance


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def wrapped(text: str, indent: str = "") -> str:
    """Wrap text to the terminal's width, without breaking paths or flags."""
    wrapper = textwrap.TextWrapper(COLUMNS, indent, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(text)


def table(names: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out a table. If it is too wide, transpose it, and if it is still too wide, list each row separately."""
    if len(rows) == 1:
        return _listed(names, rows[0])
    for cells in ([names, *rows], list(zip(names, *rows, strict=True))):
        lines = aligned(cells)
        if max(map(len, lines)) <= COLUMNS:
            return lines
    return "\n\n".join("\n".join(_listed(names, row)) for row in rows).splitlines()


def _listed(names: Sequence[str], values: Sequence[str]) -> list[str]:
    indent = " " * (max(map(len, names)) + 2)
    lines = []
    for name, value in zip(names, values, strict=True):
        fits = len(indent + value) <= COLUMNS
        text = value if fits else wrapped(value, indent).lstrip()
        lines += (name.ljust(len(indent)) + text).rstrip().splitlines()
    return lines
