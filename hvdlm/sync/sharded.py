"""`shard_weights`. Each backward pass has summed the gradients already, so only a few numbers are left to exchange."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hvdlm.checkpoint.state import Placement
from hvdlm.cluster.communicator import Communicator
from hvdlm.optim.optimizer import Gradient, Scope
from hvdlm.sync.base import Share, StopRequests, Sync
from hvdlm.sync.counter import StepCounter
from hvdlm.sync.device_stats import DeviceStats
from hvdlm.sync.stats import StepStats

if TYPE_CHECKING:  # importing `fully_shard` takes a second
    from hvdlm.sync.fsdp import ShardedParameters


class ShardedWeights(Sync):
    def __init__(self, comm: Communicator, parameters: "ShardedParameters", requests: StopRequests) -> None:
        super().__init__(comm, parameters, requests)
        self.scope = Scope([parameters.pieces], Placement.SHARDED)
        self._sharded = parameters
        self._counter = StepCounter(self.device)
        self._summed = DeviceStats.of(self.device)

    def divisor(self, share: Share) -> int:
        return share.step_tokens

    def idle_passes(self, passes: int) -> int:
        """Every pass needs all ranks. The counts travel between the hosts, so no GPU is waited for."""
        return int(self.comm.start_gather(torch.tensor([passes]), "passes")().max()) - passes

    def after_backward(self, share: Share, loss: Tensor) -> Gradient:
        mine = DeviceStats.of(self.device, share.tokens, share.sentences, self.requests())
        mine = replace(mine, loss=loss, squares=self.gradient_norm().double() ** 2)
        self._summed = DeviceStats.unpack(self.comm.start_sum(mine.pack(), "stats")())
        return Gradient(self._summed.loss, self._summed.squares.sqrt().float())

    def after_step(self, applied: Tensor | None) -> StepStats:
        assert applied is not None
        self._counter.count(self._summed, applied)
        return self._counter.end_step()

    def settle(self) -> StepStats:
        return self._counter.unreported()

    def last_agreed(self) -> None:
        """The lost rank's shard is gone."""

    def close(self) -> None:
        self._sharded.close()
