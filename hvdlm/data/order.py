"""Which sentences each step trains on. Nothing here depends on the number of ranks.

An epoch is a permutation of all slots, a pure function of seed and epoch. Sub-epochs cut it into parts, and
steps cut those by tokens. The order is part of the stored format: a change needs a new VERSION, and the old one
kept for the runs that use it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from hvdlm.config import Config
from hvdlm.counts import Position
from hvdlm.data.corpus import Corpus
from hvdlm.data.permutation import derive, permute
from hvdlm.errors import UserError

VERSION = 1
_PLAN_AHEAD = 16_384  # slots; the permutation is four times faster in large calls

#: One row for each sentence, or for each `max_len` tokens of a longer one. `start` indexes its corpus's tokens.
WINDOW = np.dtype([(name, np.int64) for name in ("slot", "index", "count", "corpus", "start", "length")])
Windows = NDArray[np.void]


@dataclass(frozen=True)
class Step:
    windows: Windows
    tokens: int
    #: The share of the run that is done, at the middle of this step and after it.
    progress: float
    done: float
    after: Position
    ends_sub_epoch: bool
    #: Whether it is the first step of an epoch other than the first.
    repeats_corpus: bool


class Order:
    def __init__(
        self, corpora: Sequence[Corpus], weights: Sequence[float], seed: int, epochs: float, split: int, max_len: int
    ) -> None:
        self.corpora, self.seed, self.split, self.max_len = corpora, seed, split, max_len
        self.sub_epochs = math.ceil(Fraction(str(epochs)) * split)
        # Use Fraction, since ceil(0.07 * 100) is 8 with floats.
        self.slots = [math.ceil(Fraction(str(w)) * len(corpus)) for corpus, w in zip(corpora, weights, strict=True)]
        self._bounds = np.cumsum([0, *self.slots])
        self.size = sum(self.slots)
        self._budget = math.ceil(Fraction(str(epochs)) * self.size)
        if split > self.size:
            raise UserError(f"data.epoch_split={split} exceeds the epoch's {self.size} sentences; lower it")

    @classmethod
    def of(cls, config: Config, corpora: Sequence[Corpus], weights: Sequence[float]) -> "Order":
        return cls(corpora, weights, config.seed, config.train.epochs, config.data.epoch_split, config.model.max_len)

    @property
    def tokens_by_corpus(self) -> list[int]:
        """The tokens per epoch from each corpus. For a fractional weight, this is an average."""
        return [len(corpus.tokens) * m // len(corpus) for corpus, m in zip(self.corpora, self.slots, strict=True)]

    def _first_slot(self, sub_epoch: int) -> int:
        """The sub-epoch's first slot, counted from the start of the run."""
        return min(sub_epoch * self.size // self.split, self._budget)

    def done(self, position: Position) -> float:
        return (self._first_slot(position.sub_epoch) + position.slot) / self._first_slot(self.sub_epochs)

    def sentences(self, epoch: int, start: int, stop: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The corpus and sentence at these places of an epoch."""
        slots = permute(np.arange(start, stop), self.size, derive("epoch", self.seed, epoch))
        which = np.searchsorted(self._bounds, slots, side="right") - 1
        for index, (corpus, m) in enumerate(zip(self.corpora, self.slots, strict=True)):
            # Each epoch goes on where the last one ended, so a weight of 0.25 covers a corpus in four epochs.
            mine = which == index
            turn = (epoch * m + slots[mine] - self._bounds[index]) % len(corpus)
            slots[mine] = permute(turn, len(corpus), derive("corpus", self.seed, index))
        return which, slots

    def steps(self, position: Position, batch_tokens: int) -> Iterator[Step]:
        """The run's steps from `position` on. They are the same whichever step one starts from."""
        while position.sub_epoch < self.sub_epochs:
            yield from self._sub_epoch_steps(position, batch_tokens)
            position = Position(position.sub_epoch + 1)

    def _sub_epoch_steps(self, position: Position, batch_tokens: int) -> Iterator[Step]:
        base = self._first_slot(position.sub_epoch)
        size = self._first_slot(position.sub_epoch + 1) - base
        planned = min(size, position.slot + _PLAN_AHEAD)
        queue = self._windows(base, position.slot, planned)[position.window :]
        ends = queue["length"].cumsum()  # ends[i]: the tokens up to and including queue[i]
        while len(queue) or planned < size:
            while planned < size and (not len(queue) or ends[-1] < 2 * batch_tokens):
                further = min(size, planned + _PLAN_AHEAD)
                queue = np.concatenate([queue, self._windows(base, planned, further)])
                ends = queue["length"].cumsum()
                planned = further
            count = _windows_in_step(ends, batch_tokens)
            tokens = int(ends[count - 1])
            yield self._step(queue[:count], tokens, position.sub_epoch)
            queue = queue[count:]
            ends = ends[count:] - tokens

    def _step(self, windows: Windows, tokens: int, sub_epoch: int) -> Step:
        base = self._first_slot(sub_epoch)
        total = self._first_slot(self.sub_epochs)
        first, last = windows[0], windows[-1]
        began = (base + int(first["slot"]) + first["index"] / first["count"]) / total
        done = (base + int(last["slot"]) + (last["index"] + 1) / last["count"]) / total
        finished_slots, window = divmod(int(last["index"]) + 1, int(last["count"]))
        slot = int(last["slot"]) + finished_slots
        ends_sub_epoch = base + slot == self._first_slot(sub_epoch + 1)
        after = Position(sub_epoch + 1) if ends_sub_epoch else Position(sub_epoch, slot, window)
        repeats = sub_epoch > 0 and not (sub_epoch % self.split or first["slot"] or first["index"])
        return Step(windows, tokens, float(began + done) / 2, float(done), after, ends_sub_epoch, repeats)

    def _windows(self, base: int, start: int, stop: int) -> Windows:
        epoch, offset = divmod(base, self.size)
        which, sentences = self.sentences(epoch, offset + start, offset + stop)
        starts, lengths = np.empty_like(sentences), np.empty_like(sentences)
        for index, corpus in enumerate(self.corpora):
            mine = which == index
            starts[mine] = corpus.offsets[sentences[mine]]
            lengths[mine] = corpus.offsets[sentences[mine] + 1] - starts[mine]
        counts = -(-lengths // self.max_len)
        owner = np.repeat(np.arange(len(counts)), counts)
        windows = np.empty(len(owner), WINDOW)
        windows["slot"], windows["count"], windows["corpus"] = start + owner, counts[owner], which[owner]
        windows["index"] = np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
        windows["start"] = starts[owner] + windows["index"] * self.max_len
        windows["length"] = np.minimum(lengths[owner] - windows["index"] * self.max_len, self.max_len)
        return windows


def _windows_in_step(ends: NDArray[np.int64], batch_tokens: int) -> int:
    count = max(1, int(np.searchsorted(ends, batch_tokens, side="right")))
    left = int(ends[-1])
    if batch_tokens < left < 2 * batch_tokens:
        # Even out the last two steps, or the last might be one sentence at the full learning rate.
        return min(count, int(np.searchsorted(ends, (left + 1) // 2)) + 1)
    return count
