"""`reduce_type: grad`. Gradients are summed every step, so N ranks compute what one would."""

from dataclasses import replace

import torch
from torch import Tensor

from hvdlm.cluster.communicator import Communicator, Pending
from hvdlm.optim.flat import FlatParameters, Piece
from hvdlm.optim.optimizer import Scope
from hvdlm.sync.base import Agreed, Gradient, Share, Sync, Wishes
from hvdlm.sync.buckets import Departures, stretch
from hvdlm.sync.news import News
from hvdlm.sync.tally import Tally


class GradientSum(Sync):
    """By allreduce. scattered.py has the forms with a sharded optimizer and with 16 bits, and few_bits.py the rest."""

    def __init__(self, comm: Communicator, flat: FlatParameters, wishes: Wishes, buckets: list[list[Piece]]) -> None:
        super().__init__(comm, flat, wishes)
        self.scope = Scope([flat.pieces])
        self.bucket_grads = [stretch(bucket, flat.grads) for bucket in buckets]
        self._departures = Departures(flat, buckets, self._send)
        self._under_way: list[Pending] = []
        self._summed = self._counted = Tally.of(self.device)
        self._unread: _OnItsWayToTheHost | None = None

    def divisor(self, share: Share) -> int:
        """The step's tokens on all ranks: a mean of the ranks' means would overweight the emptier ones."""
        return share.step_tokens

    def before_last_pass(self) -> None:
        self._departures.watch()

    def _send(self, index: int) -> None:
        self._under_way.append(self.comm.start_sum(self.bucket_grads[index], f"grad.{index}"))

    def after_backward(self, share: Share, loss: Tensor) -> Gradient:
        self._departures.finish()
        mine = replace(Tally.of(self.device, share.tokens, share.sentences, self.wishes()), loss=loss)
        self._summed, norm = self._complete(mine)
        return Gradient(self._summed.loss, norm)

    def _complete(self, mine: Tally) -> tuple[Tally, Tensor]:
        """Wait for all that was sent. Returns the sum of the ranks' tallies, and the gradient's norm."""
        summed = self._sum_tally(mine)
        while self._under_way:
            self._under_way.pop()()
        return summed, self.gradient_norm()

    def _sum_tally(self, mine: Tally) -> Tally:
        return Tally.unpack(self.comm.start_sum(mine.pack(), "tally")())

    def after_step(self, applied: Tensor | None) -> News:
        """The news of the step before, so that the host never waits for the step that it has just queued."""
        assert applied is not None
        self._counted = self._counted.emptied().then(self._summed, applied)
        news = self.settle()
        self._unread = _OnItsWayToTheHost(self._counted)
        return news

    def settle(self) -> News:
        news = self._unread.wait().news() if self._unread else News()
        self._unread = None
        return news

    def last_agreed(self) -> Agreed | None:
        """The optimizer has not begun the step that failed, unless that was queued on a GPU behind the sum."""
        return None if self.comm.queues_on_gpu else Agreed(self.flat.weights, self.settle())

    def close(self) -> None:
        self._departures.close()


class _OnItsWayToTheHost:
    def __init__(self, tally: Tally) -> None:
        packed = tally.pack()
        self._copy = packed.to("cpu", non_blocking=True)
        self._copied = None
        if packed.is_cuda:
            self._copied = torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))

    def wait(self) -> Tally:
        if self._copied:
            self._copied.synchronize()
        return Tally.unpack(self._copy)
