"""`reduce_type: param`. Ranks train alone, and now and then take the mean of their changes together."""

import math

import torch
from torch import Tensor

from hvdlm.config import SyncConfig
from hvdlm.training.compression import Quantizer
from hvdlm.training.feed import Work
from hvdlm.training.sync import Outcome, Parts, Sync


def period(config: SyncConfig, step: int) -> int:
    """Short at first: ranks that start apart from random weights learn features that do not average."""
    growing = math.ceil(config.period_growth * step) if config.period_growth else config.sync_step
    return min(config.sync_step, growing)


class ParameterAverage(Sync):
    def __init__(self, parts: Parts, config: SyncConfig) -> None:
        super().__init__(parts)
        self.config = config
        self._anchor = self.flat.weights.clone()  # the weights after the last average
        self._velocity = torch.zeros_like(self._anchor) if config.outer_momentum else None
        if self._velocity is not None:
            self.state = self.flat.views(self._velocity, "outer_momentum/")
        self._quantizer = Quantizer(config.compress_bits, self._anchor) if config.compress_bits else None
        self._counts = self._on_device([0] * 4)
        self._steps = self._my_tokens = self._all_tokens = 0

    def step(self, work: Work, lr: float, number: int) -> Outcome:
        if work.passes:
            self._counts += self._update(lr, self._gradients(work, work.tokens))
        self._steps += 1
        self._my_tokens += work.tokens
        self._all_tokens += work.step.tokens
        return self.settle() if self._steps >= period(self.config, number) else Outcome()

    @torch.no_grad()
    def settle(self) -> Outcome:
        if not self._steps:
            return Outcome()
        share = self._my_tokens / self._all_tokens
        change = self.flat.weights.sub_(self._anchor)  # in place: the weights are about to be replaced
        size = change.norm()
        if not size.isfinite():  # weights that overflowed must reach no other rank
            change.zero_()
            size, self._failing = size.zero_(), self._failing.clamp(min=self._steps)
        mine = torch.cat([self._counts, self._votes(), torch.stack([self._failing, share * size.double() ** 2])])
        tallies = self.comm.start_gather(mine, "tally")
        mean = self._sum(change.mul_(share))
        by_rank = tallies()
        summed, mean_size = by_rank.sum(0).tolist(), float(mean.norm()) ** 2
        outcome = self._outcome(summed[:4], summed[4:-2], float(by_rank[:, -2].max()))
        outcome.drift = math.sqrt(max(0.0, summed[-1] / mean_size - 1)) if mean_size else 0.0
        self._outer_step(mean)
        self._counts.zero_()
        self._steps = self._my_tokens = self._all_tokens = 0
        return outcome

    def _sum(self, change: Tensor) -> Tensor:
        if self._quantizer:
            return self._quantizer.total(self.comm.start_gather(self._quantizer.encode(change), "change")())
        return self.comm.start_sum(change, "change")()

    def _outer_step(self, mean: Tensor) -> None:
        """Nesterov momentum on the mean change. With none, and a rate of 1, this is plain averaging."""
        if self._velocity is not None:
            self._velocity.mul_(self.config.outer_momentum).add_(mean)
            mean.add_(self._velocity, alpha=self.config.outer_momentum)
        self.flat.weights.copy_(self._anchor.add_(mean, alpha=self.config.outer_lr))
