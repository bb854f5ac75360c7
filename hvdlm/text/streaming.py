"""Batching lines from a pipe without making its writer wait."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Line = TypeVar("Line")


def arriving(lines: Iterable[Line], limit: int = 2048) -> Iterator[list[Line]]:
    """Whatever has arrived: single lines from a program that waits for each answer, full batches from a fast one."""
    ready: queue.Queue[Line | Exception | None] = queue.Queue(limit)

    def read() -> None:
        try:
            for line in lines:
                ready.put(line)
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=read, name="hvdlm-read", daemon=True).start()
    batch: list[Line] = []
    while (item := ready.get()) is not None and not isinstance(item, Exception):
        batch.append(item)
        if ready.empty():
            time.sleep(0.002)
        if ready.empty() or len(batch) >= limit:
            yield batch
            batch = []
    if batch:
        yield batch
    if item:
        raise item
