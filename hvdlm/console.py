"""Text for the terminal: the package's log on standard error, and tables."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tqdm import tqdm


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "beside_bar", False):  # a progress bar says the same
            with suppress(OSError):  # a closed terminal is no reason to lose a run
                prefix = "warning: " if record.levelno == logging.WARNING else ""
                tqdm.write(f"{prefix}{record.getMessage()}\n", file=sys.stderr, end="")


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


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
