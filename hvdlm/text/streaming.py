"""Batching lines from a pipe without making its writer wait."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Line = TypeVar("Line")


def arriving(lines: Iterable[Line], length: Callable[[Line], int], limit: int = 1 << 18) -> Iterator[list[Line]]:
    """Batch the lines that have arrived: one at a time from an interactive writer, full batches from a fast one.

    A batch has about `limit` characters at most, and reading stays no further ahead than that.
    """
    ready: queue.Queue[Line | Exception | None] = queue.Queue()

    def read() -> None:
        ahead = 0
        try:
            for line in lines:
                ready.put(line)
                ahead += length(line) + 1
                if ahead >= limit:
                    ready.join()
                    ahead = 0
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=read, name="hvdlm-read", daemon=True).start()
    batch: list[Line] = []
    while (item := ready.get()) is not None and not isinstance(item, Exception):
        batch.append(item)
        if ready.empty():
            time.sleep(0.002)
        if ready.empty():
            yield batch
            for _ in batch:
                ready.task_done()
            batch = []
    if batch:
        yield batch
    if item:
        raise item
