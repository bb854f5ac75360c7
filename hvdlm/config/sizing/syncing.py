"""How often and in how many bits the ranks exchange, for a measured link. docs/syncing.md describes the choice."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

#: The largest share of the time that goes to waiting for the link, and to rounding for it.
MOST_WAITING = 0.1
#: Rough guesses of the rise in perplexity, in percent, from rounding gradients to so many bits. They rank the
#: exchanges, and are part of the doctor's estimate.
_COST_OF_BITS = {32: 0.0, 16: 0.01, 8: 0.1, 4: 0.4, 2: 1.5, 1: 3.5}
_SCALE_BITS = 0.125
_LONGEST_STRETCHED = 8  # steps
_PERIODS = sorted({round(1.2**power) for power in range(60)})
OUTER_KEYS = ("sync.outer_lr", "sync.outer_momentum", "sync.outer_stretch", "sync.outer_lookahead")
#: They are chosen with the period.
LINK_KEYS = ("sync.grad_bits", "sync.compress_bits", "sync.overlap_steps")
#: Whoever gives one of these wants averages, and not sums of gradients.
AVERAGING_KEYS = (*OUTER_KEYS, "sync.period_growth", "sync.compress_bits", "sync.overlap_steps")


@dataclass(frozen=True)
class Link:
    #: The seconds of an allreduce of one number, and the bytes per second of a large one.
    latency: float
    rate: float
    ranks: int
    #: The seconds per weight that a rank works to send a sum in a few bits.
    rounding: float = 0.0

    def seconds(self, weights: int, bits: int) -> float:
        """Of one sum."""
        legs = 2 if bits < 32 and self.ranks > 2 else 1
        return legs * self.latency + weights * (bits + _SCALE_BITS * (bits < 16)) / 8 / self.rate


#: For ranks that never wait.
NO_LINK = Link(0.0, math.inf, 1)


@dataclass(frozen=True)
class Exchange:
    #: The steps between two averages. With 0, the ranks sum their gradients in every step.
    period: int
    bits: int
    overlap: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        if not self.period:
            return {"sync.sync_step": 0, "sync.grad_bits": self.bits}
        bits = None if self.bits == 32 else self.bits
        return {"sync.sync_step": self.period, "sync.compress_bits": bits, "sync.overlap_steps": self.overlap}

    def waiting(self, link: Link, weights: int, step_seconds: float) -> float:
        """The seconds that it adds to a step. The backward pass hides up to half of a sum of gradients."""
        travel = link.seconds(weights, self.bits)
        rounding = weights * link.rounding if self.bits < 16 else 0
        if not self.period:
            return rounding + travel - min(travel, step_seconds) / 2
        return (rounding + max(0, travel - min(self.overlap, self.period) * step_seconds)) / self.period

    def cost(self, ranks: int) -> float:
        """A rough rise in perplexity, in percent. That of averages is fitted to the runs in docs/benchmarks.md."""
        if not self.period:
            return _COST_OF_BITS[self.bits]
        averaging = 1.9 * (ranks - 1) ** 0.7 * (1 + self.period / 100)
        lateness = (1 + 2 * self.overlap / self.period) ** 0.55  # those runs had none, so this is a guess
        return averaging * lateness + 0.9 * (ranks - 1) * _COST_OF_BITS[self.bits]


def choose_exchange(link: Link, weights: int, step_seconds: float, given: Mapping[str, Any]) -> Exchange:
    """The one that costs the least perplexity, of those that the link bears and that keep the `given` keys."""

    def order(exchange: Exchange) -> tuple[float, float]:
        waiting = exchange.waiting(link, weights, step_seconds)
        return max(MOST_WAITING, waiting / (waiting + step_seconds)), exchange.cost(link.ranks)

    return min(_exchanges(link, weights, step_seconds, given), key=order)


def _exchanges(link: Link, weights: int, step_seconds: float, given: Mapping[str, Any]) -> Iterator[Exchange]:
    if not given.keys() & set(AVERAGING_KEYS):
        for bits in [given["sync.grad_bits"]] if "sync.grad_bits" in given else _COST_OF_BITS:
            if bits >= 16 or given.get("sync.shard_optimizer") is not True:
                yield Exchange(0, bits)
    for bits in [given["sync.compress_bits"] or 32] if "sync.compress_bits" in given else (32, 4, 2):
        hides_all = math.ceil(1.25 * link.seconds(weights, bits) / step_seconds)  # with room for a slow moment
        for overlap in [given["sync.overlap_steps"]] if "sync.overlap_steps" in given else (0, hides_all):
            shortest = 1 if "sync.overlap_steps" in given else 2 * overlap  # a link that is never idle slows the host
            yield from (Exchange(period, bits, overlap) for period in _PERIODS if period >= shortest)


def outer_settings(period: int) -> dict[str, Any]:
    """Stretching suits short periods. After long ones, each rank has gone too far alone, and momentum does better."""
    values = (0.92, 0.0, True, 0.6) if period <= _LONGEST_STRETCHED else (1.0, 0.5, False, 0.0)
    return dict(zip(OUTER_KEYS, values, strict=True))
