"""Dividing a step among ranks and forward passes, and gathering one rank's tokens."""

import heapq
import queue
import threading
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from hvdlm.data.corpus import Corpus
from hvdlm.data.order import Step, Windows

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Sequences end to end. `targets[i]` follows `inputs[i]`."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]
    lengths: NDArray[np.int64]
    #: How many sentences end in this batch.
    sentences: int


@dataclass(frozen=True)
class Shares:
    """Gives one rank its part of each step, by its weight among all ranks'."""

    corpora: Sequence[Corpus]
    rank: int
    weights: Sequence[float]

    @property
    def fraction(self) -> float:
        return self.weights[self.rank] / sum(self.weights)

    def batches(self, step: Step, capacity: int | None) -> list[Batch]:
        """One for each pass, and none if nothing is left for this rank."""
        owners = divide(step.windows["length"], self.weights)
        passes = fill(step.windows[owners == self.rank], capacity)
        tokenizer = self.corpora[0].tokenizer
        return [gather(windows, self.corpora, tokenizer.ids.bos) for windows in passes]


def even_lengths(tokens: int, longest: int) -> NDArray[np.int64]:
    whole, rest = divmod(tokens, longest)
    return np.array([longest] * whole + [rest] * (rest > 0), np.int64)


def made_up(tokens: int, longest: int, vocab_size: int) -> Batch:
    """For trying or timing a pass."""
    ids = np.arange(tokens) % vocab_size
    return Batch(ids, ids, even_lengths(tokens, longest), 0)


def divide(lengths: NDArray[np.int64], weights: Sequence[float]) -> NDArray[np.int64]:
    """The rank of each sequence: longest first, each to the rank that would be done with it soonest."""
    owners = np.zeros(len(lengths), np.int64)
    if len(weights) > 1:
        heaps = {weight: [(0, rank) for rank, w in enumerate(weights) if w == weight] for weight in weights}
        order = np.argsort(-lengths, kind="stable")
        for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
            _, weight = min(((heap[0][0] + length) / weight, weight) for weight, heap in heaps.items())
            load, rank = heaps[weight][0]
            heapq.heapreplace(heaps[weight], (load + length, rank))
            owners[index] = rank
    return owners


def fill(windows: Windows, capacity: int | None) -> list[Windows]:
    """Forward passes of at most `capacity` tokens (or one longer window), each sorted longest first."""
    windows = windows[np.argsort(-windows["length"], kind="stable")]
    if capacity is None or windows["length"].sum() <= capacity:
        return [windows] if len(windows) else []
    rooms: list[int] = []
    passes: list[list[int]] = []
    for index, length in enumerate(windows["length"].tolist()):
        first = next((k for k, room in enumerate(rooms) if room >= length), len(rooms))
        if first == len(rooms):
            rooms.append(capacity)
            passes.append([])
        rooms[first] -= length
        passes[first].append(index)
    return [windows[members] for members in passes]


def gather(windows: Windows, corpora: Sequence[Corpus], bos: int) -> Batch:
    lengths = windows["length"].copy()
    firsts = lengths.cumsum() - lengths
    places = np.repeat(windows["start"] - firsts, lengths) + np.arange(lengths.sum())
    which = np.repeat(windows["corpus"], lengths)
    inputs, targets = np.empty_like(places), np.empty_like(places)
    for index in np.unique(windows["corpus"]):
        mine = which == index
        targets[mine] = corpora[index].tokens[places[mine]]
        inputs[mine] = corpora[index].tokens[places[mine] - 1]
    inputs[firsts[windows["index"] == 0]] = bos
    return Batch(inputs, targets, lengths, int(np.count_nonzero(windows["index"] + 1 == windows["count"])))


@dataclass(frozen=True)
class _End:
    error: Exception | None


def prefetch(items: Iterable[T], depth: int = 4) -> Generator[T, None, None]:
    """Produce `items` in a thread, a few ahead. Its errors surface here."""
    ready: queue.Queue[T | _End] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put(item)
                if closed.is_set():
                    return
            ready.put(_End(None))
        except Exception as error:
            ready.put(_End(error))

    thread = threading.Thread(target=produce, name="hvdlm-prefetch", daemon=True)
    thread.start()
    try:
        while not isinstance(item := ready.get(), _End):
            yield item
        if item.error:
            raise item.error
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
        thread.join()
