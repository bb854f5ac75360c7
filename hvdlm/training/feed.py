"""This rank's part of each step, made ready ahead of time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from hvdlm.data.batches import divide, fill, gather
from hvdlm.data.order import Order, Position, Step
from hvdlm.training.backprop import Backprop, Packed


@dataclass(frozen=True)
class Work:
    step: Step
    #: This rank's passes, tokens and finished sentences. A rank's part may be empty.
    passes: list[Packed]
    tokens: int
    sentences: int

    @property
    def padding(self) -> int:
        return sum(packed.rows.shape[1] for packed in self.passes) - self.tokens


@dataclass(frozen=True)
class Feed:
    order: Order
    backprop: Backprop
    batch_tokens: int
    rank: int
    rank_weights: Sequence[float]
    #: The background check of the corpora.
    verified: Future[None]

    def work(self, position: Position) -> Iterator[Work]:
        corpora = self.order.corpora
        for step in self.order.steps(position, self.batch_tokens):
            if self.verified.done():
                self.verified.result()
            mine = step.windows[divide(step.windows["length"], self.rank_weights) == self.rank]
            batches = [
                gather(part, corpora, corpora[0].tokenizer.ids.bos) for part in fill(mine, self.backprop.capacity)
            ]
            passes = [self.backprop.pack(batch) for batch in batches]
            yield Work(step, passes, int(mine["length"].sum()), sum(batch.sentences for batch in batches))
