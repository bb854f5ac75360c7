"""`reduce_type: grad`. Gradients are summed every step, so N ranks compute what one would."""

from dataclasses import replace

import torch
from torch import Tensor

from hvdlm.cluster.communicator import Communicator, Pending
from hvdlm.optim.flat import FlatParameters, Piece
from hvdlm.optim.optimizer import Gradient, Scope
from hvdlm.sync.base import Agreed, Share, StopRequests, Sync
from hvdlm.sync.buckets import BucketSender, stretch
from hvdlm.sync.device_stats import DeviceStats
from hvdlm.sync.rows import RowSum
from hvdlm.sync.stats import StepStats


class GradientSum(Sync):
    """By allreduce. scattered.py has the forms with a sharded optimizer and with 16 bits, and few_bits.py the rest."""

    def __init__(
        self, comm: Communicator, flat: FlatParameters, requests: StopRequests, buckets: list[list[Piece]]
    ) -> None:
        super().__init__(comm, flat, requests)
        self.scope = Scope([flat.pieces])
        self.bucket_grads = [stretch(bucket, flat.grads) for bucket in buckets]
        self._sender = BucketSender(flat, buckets, self._send)
        self.row_sum = RowSum(comm)
        self._under_way: list[Pending] = []
        self._summed = self._counted = DeviceStats.of(self.device)
        #: The last step that the weights hold, and the next one while the optimizer is at work on it.
        self._done: Share | None = None
        self._updating: Share | None = None
        self._unread: _OnItsWayToTheHost | None = None

    def divisor(self, share: Share) -> int:
        """The step's tokens on all ranks: a mean of the ranks' means would overweight the emptier ones."""
        return share.step_tokens

    def before_step(self, share: Share) -> None:
        if share.used:
            self.row_sum.announce(share.used)

    def before_last_pass(self) -> None:
        self._sender.watch()

    def _send(self, index: int) -> None:
        self._under_way.append(self.comm.start_sum(self.bucket_grads[index], f"grad.{index}"))

    def after_backward(self, share: Share, loss: Tensor) -> Gradient:
        self._sender.finish()
        if self.flat.table:
            self.row_sum.send(self.flat.table.of(self.flat.grads))
        mine = replace(DeviceStats.of(self.device, share.tokens, share.sentences, self.requests()), loss=loss)
        self._summed, norm = self._complete(mine)
        rows = self.row_sum.finish() if self.flat.table else None
        self._updating = share
        if share.empties_table:
            self.flat.weights[self.flat.dense_size :] = 0
        return Gradient(self._summed.loss, norm, rows)

    def _complete(self, mine: DeviceStats) -> tuple[DeviceStats, Tensor]:
        """Wait for all that was sent. Returns the sum of the ranks' stats, and the gradient's norm."""
        summed = self._sum_stats(mine)
        while self._under_way:
            self._under_way.pop()()
        return summed, self.gradient_norm()

    def _sum_stats(self, mine: DeviceStats) -> DeviceStats:
        return DeviceStats.unpack(self.comm.start_sum(mine.pack(), "stats")())

    def after_step(self, applied: Tensor | None) -> StepStats:
        """The stats of the step before, so that the host never waits for the step that it has just queued."""
        assert applied is not None
        self._done, self._updating = self._updating, None
        self._counted = self._counted.emptied().then(self._summed, applied)
        stats = self.settle()
        self._unread = _OnItsWayToTheHost(self._counted)
        return stats

    def settle(self) -> StepStats:
        stats = self._unread.wait().stats() if self._unread else StepStats()
        self._unread = None
        return stats

    def last_agreed(self) -> Agreed | None:
        """The optimizer has not begun the step that failed, unless that was queued on a GPU behind the sum."""
        if self._updating or self.comm.queues_on_gpu:
            return None
        return Agreed(self.flat.weights, self._done, self.settle())

    def close(self) -> None:
        self._sender.close()


class _OnItsWayToTheHost:
    def __init__(self, stats: DeviceStats) -> None:
        packed = stats.pack()
        self._copy = packed.to("cpu", non_blocking=True)
        self._copied = None
        if packed.is_cuda:
            self._copied = torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))

    def wait(self) -> DeviceStats:
        if self._copied:
            self._copied.synchronize()
        return DeviceStats.unpack(self._copy)
