"""Batching lines from a pipe without making its writer wait."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator


def arriving(lines: Iterable[str], limit: int = 2048) -> Iterator[list[str]]:
    """Whatever has arrived: single lines from a program that waits for each answer, full batches from a fast one."""
    ready: queue.Queue[str | Exception | None] = queue.Queue(limit)

    def read() -> None:
        try:
            for line in lines:
                ready.put(line)
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=read, name="hvdlm-read", daemon=True).start()
    batch: list[str] = []
    while isinstance(item := ready.get(), str):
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
