"""`reduce_type: param`. Ranks train alone, and now and then take the mean of their changes together."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hvdlm.checkpoint.state import Held, Spread
from hvdlm.cluster.communicator import Communicator, Pending
from hvdlm.config import SyncConfig
from hvdlm.optim.flat import FlatParameters
from hvdlm.optim.optimizer import Scope
from hvdlm.sync.base import Agreed, Gradient, Share, Sync, Wishes
from hvdlm.sync.compression import Quantizer
from hvdlm.sync.news import News
from hvdlm.sync.sums import ExactSum, Sum, rounded_sum
from hvdlm.sync.tally import Tally

_BLOCK = 256  # changes that share a scale


def period(config: SyncConfig, step: int) -> int:
    """Short at first: ranks that start apart from random weights learn features that do not average."""
    growing = math.ceil(config.period_growth * step) if config.period_growth else config.sync_step
    return min(config.sync_step, growing)


@dataclass
class _Trip:
    """An average on its way."""

    shares: list[Share]
    tallies: Pending
    #: The steps that are trained meanwhile, and this rank's weights before them.
    steps: int
    left_from: Tensor | None
    relayed: bool = False


class ParameterAverage(Sync):
    def __init__(self, comm: Communicator, flat: FlatParameters, wishes: Wishes, config: SyncConfig) -> None:
        super().__init__(comm, flat, wishes)
        self.scope = Scope([flat.pieces], Spread.OWN)
        self._config = config
        self._anchor = flat.weights.clone()  # the weights after the last average
        self._velocity = torch.zeros_like(self._anchor) if config.outer_momentum else None
        if self._velocity is not None:
            views = flat.views(self._velocity)
            self.held = [Held.whole(f"outer_momentum/{name}", view) for name, view in views.items()]
        self._sum: Sum = ExactSum(comm, "change")
        if config.compress_bits:
            self._sum = rounded_sum(comm, "change", Quantizer(config.compress_bits, _BLOCK), self._anchor, config.relay)
        self._trip: _Trip | None = None
        #: The steps since an average last left, and this rank's counts of the latest and of them all.
        self._shares: list[Share] = []
        self._latest = self._counted = Tally.of(self.device)

    def divisor(self, share: Share) -> int:
        return max(1, share.tokens)

    def after_backward(self, share: Share, loss: Tensor) -> Gradient | None:
        self._shares.append(share)
        self._relay_at_half_time(len(self._shares) - 0.5)
        if not share.tokens:
            return None
        self._latest = replace(Tally.of(self.device, share.tokens, share.sentences), loss=loss)
        return Gradient(loss, self.gradient_norm())

    @torch.no_grad()
    def after_step(self, applied: Tensor | None) -> News:
        if applied is not None:
            self._counted = self._counted.then(self._latest, applied)
        steps = len(self._shares)
        self._relay_at_half_time(steps)
        news = self._arrive() if self._trip and steps >= self._trip.steps else News()
        due_after = period(self._config, self._shares[-1].step)
        if steps < due_after:
            return news
        if not self._config.overlap_steps:
            return self.settle()
        self._leave(min(self._config.overlap_steps, due_after))  # periods only grow, so it is back before the next
        return news

    @torch.no_grad()
    def settle(self) -> News:
        news = self._arrive() if self._trip else News()
        if self._shares:
            self._leave(steps=0)
            news.add(self._arrive())
        return news

    @property
    def steps_apart(self) -> int:
        return len(self._shares) + (len(self._trip.shares) if self._trip else 0)

    def last_agreed(self) -> Agreed | None:
        return None if self.comm.queues_on_gpu else Agreed(self._anchor, News())

    def _leave(self, steps: int) -> None:
        """Start an average, which arrives so many steps later."""
        weights = self.flat.weights
        change = weights - self._anchor if steps else weights.sub_(self._anchor)  # in place, if they are not needed
        if not change.norm().isfinite():  # weights that overflowed must reach no other rank
            weights.copy_(self._anchor)
            change.zero_()
            self._counted = replace(self._counted, failing=self._counted.failing.clamp(min=len(self._shares)))
        weight = float(self._counted.tokens) / _planned_tokens(self._shares)  # skipped steps give a rank no say
        votes = Tally.of(self.device, votes=self.wishes()).votes
        mine = replace(self._counted, votes=votes, squares=weight * change.norm().double() ** 2)
        tallies = self.comm.start_gather(mine.pack(), "tally")
        self._sum.start(change.mul_(weight))
        self._trip = _Trip(self._shares, tallies, steps, weights.clone() if steps else None)
        self._counted = self._counted.emptied()
        self._shares = []

    def _relay_at_half_time(self, steps_done: float) -> None:
        trip = self._trip
        if trip and not trip.relayed and steps_done >= trip.steps / 2:
            self._sum.relay()
            trip.relayed = True

    def _arrive(self) -> News:
        trip = self._trip
        assert trip
        self._relay_at_half_time(trip.steps)
        mean = self._sum.finish()
        by_rank = trip.tallies().cpu()
        self._trip = None

        total = replace(Tally.unpack(by_rank.sum(0)), failing=Tally.unpack(by_rank).failing.max())
        news = total.news()
        to_mean = _planned_tokens(trip.shares) / max(1, news.totals.tokens)  # 1, unless steps were skipped
        mean.mul_(to_mean)
        news.drift = _drift(float(total.squares) * to_mean, float(mean.norm()) ** 2)
        if self._config.outer_stretch:
            mean.mul_(min(math.hypot(1, news.drift), math.sqrt(self.comm.size)))  # at most as for unrelated changes
        self._outer_step(mean)
        if trip.left_from is None:
            self.flat.weights.copy_(self._anchor)
        else:  # what this rank has learnt meanwhile stays on top
            self.flat.weights.sub_(trip.left_from).add_(self._anchor)
        return news

    def _outer_step(self, mean: Tensor) -> None:
        """Nesterov momentum on the mean change. With none, and a rate of 1, this is plain averaging."""
        if self._velocity is not None:
            self._velocity.mul_(self._config.outer_momentum).add_(mean)
            mean.add_(self._velocity, alpha=self._config.outer_momentum)
        self._anchor.add_(mean, alpha=self._config.outer_lr)


def _planned_tokens(shares: list[Share]) -> int:
    return sum(share.step_tokens for share in shares)


def _drift(mean_of_squares: float, square_of_mean: float) -> float:
    return math.sqrt(max(0.0, mean_of_squares / square_of_mean - 1)) if square_of_mean else 0.0
