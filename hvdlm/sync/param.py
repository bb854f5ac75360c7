"""`reduce_type: param`. Ranks train alone, and now and then take the mean of their changes together."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from hvdlm.checkpoint.state import Held, Spread
from hvdlm.cluster.communicator import Communicator
from hvdlm.config import SyncConfig
from hvdlm.optim.flat import FlatParameters
from hvdlm.optim.optimizer import Scope
from hvdlm.sync.base import Agreed, Gradient, Share, Sync, Wishes
from hvdlm.sync.compression import Quantizer
from hvdlm.sync.news import News
from hvdlm.sync.tally import Tally


def period(config: SyncConfig, step: int) -> int:
    """Short at first: ranks that start apart from random weights learn features that do not average."""
    growing = math.ceil(config.period_growth * step) if config.period_growth else config.sync_step
    return min(config.sync_step, growing)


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
        self._quantizer = Quantizer(config.compress_bits, self._anchor) if config.compress_bits else None
        #: The steps since the last average, and this rank's counts of the latest and of them all.
        self._shares: list[Share] = []
        self._latest = self._counted = Tally.of(self.device)

    def divisor(self, share: Share) -> int:
        return max(1, share.tokens)

    def after_backward(self, share: Share, loss: Tensor) -> Gradient | None:
        self._shares.append(share)
        if not share.tokens:
            return None
        self._latest = replace(Tally.of(self.device, share.tokens, share.sentences), loss=loss)
        return Gradient(loss, self.gradient_norm())

    def after_step(self, applied: Tensor | None) -> News:
        if applied is not None:
            self._counted = self._counted.then(self._latest, applied)
        due = len(self._shares) >= period(self._config, self._shares[-1].step)
        return self.settle() if due else News()

    @torch.no_grad()
    def settle(self) -> News:
        if not self._shares:
            return News()
        change = self._take_change()
        planned_tokens = sum(share.step_tokens for share in self._shares)
        weight = float(self._counted.tokens) / planned_tokens  # skipped steps give a rank no say
        votes = Tally.of(self.device, votes=self.wishes()).votes
        mine = replace(self._counted, votes=votes, squares=weight * change.norm().double() ** 2)
        tallies = self.comm.start_gather(mine.pack(), "tally")
        mean = self._sum(change.mul_(weight))

        by_rank = tallies().cpu()
        total = replace(Tally.unpack(by_rank.sum(0)), failing=Tally.unpack(by_rank).failing.max())
        news = total.news()
        to_mean = planned_tokens / max(1, news.totals.tokens)  # 1, unless steps were skipped
        mean.mul_(to_mean)
        news.drift = _drift(float(total.squares) * to_mean, float(mean.norm()) ** 2)
        self._outer_step(mean)
        self._counted = self._counted.emptied()
        self._shares.clear()
        return news

    @property
    def agreed(self) -> bool:
        return not self._shares

    def last_agreed(self) -> Agreed | None:
        return None if self.comm.queues_on_gpu else Agreed(self._anchor, News())

    def _take_change(self) -> Tensor:
        """In the weights' own buffer, since they are about to be replaced."""
        change = self.flat.weights.sub_(self._anchor)
        if not change.norm().isfinite():  # weights that overflowed must reach no other rank
            change.zero_()
            self._counted = replace(self._counted, failing=self._counted.failing.clamp(min=len(self._shares)))
        return change

    def _sum(self, change: Tensor) -> Tensor:
        if not self._quantizer:
            return self.comm.start_sum(change, "change")()
        messages = self.comm.start_gather(self._quantizer.encode(change), "change")()
        return self._quantizer.total(messages)

    def _outer_step(self, mean: Tensor) -> None:
        """Nesterov momentum on the mean change. With none, and a rate of 1, this is plain averaging."""
        if self._velocity is not None:
            self._velocity.mul_(self._config.outer_momentum).add_(mean)
            mean.add_(self._velocity, alpha=self._config.outer_momentum)
        self._anchor.add_(mean, alpha=self._config.outer_lr)
        self.flat.weights.copy_(self._anchor)


def _drift(mean_of_squares: float, square_of_mean: float) -> float:
    return math.sqrt(max(0.0, mean_of_squares / square_of_mean - 1)) if square_of_mean else 0.0
