"""`reduce_type: grad`. Gradients are summed every step, so N ranks compute what one would."""

from functools import partial

import torch
from torch import Tensor

from hvdlm.cluster.communicator import Pending
from hvdlm.training.feed import Work
from hvdlm.training.sync import Outcome, Parts, Sync

_SMALLEST_BUCKET, _LARGEST_BUCKET = 1 << 20, 1 << 23  # elements


class GradientSum(Sync):
    """Each bucket leaves as soon as the backward pass has filled it and all before it: a fixed order."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._buckets: list[Tensor] = []
        self._sizes: list[int] = []  # parameters in each bucket
        self._missing: list[int] = []  # of those, how many still lack their gradient; empty outside the last pass
        self._pending: list[Pending] = []
        self._unread: tuple[Tensor, torch.cuda.Event | None] | None = None
        if self.comm.size > 1:
            self._cut_buckets()

    def _cut_buckets(self) -> None:
        start = end = len(self.flat.grads)
        target, members = min(max(end // 8, _SMALLEST_BUCKET), _LARGEST_BUCKET), 0
        # The model's own parameters (its output layer) are listed first, and so land in the last bucket.
        for weight in reversed(self.flat.named.values()):
            weight.register_post_accumulate_grad_hook(partial(self._filled, len(self._buckets)))
            start, members = start - weight.numel(), members + 1
            if end - start >= target or not start:
                self._buckets.append(self.flat.grads[start:end])
                self._sizes.append(members)
                end, members = start, 0

    def _filled(self, bucket: int, _: Tensor) -> None:
        if self._missing:
            self._missing[bucket] -= 1
            while len(self._pending) < len(self._buckets) and not self._missing[len(self._pending)]:
                self._send_next()

    def _send_next(self) -> None:
        index = len(self._pending)
        self._pending.append(self.comm.start_sum(self._buckets[index], f"grad.{index}"))

    def step(self, work: Work, lr: float, number: int) -> Outcome:
        # Over the step's global token count: a mean of the ranks' means would overweight the emptier ones.
        counts = self._gradients(work, work.step.tokens, before_last=lambda: self._missing.extend(self._sizes))
        self._missing.clear()
        while len(self._pending) < len(self._buckets):  # a rank without data sends its zeros
            self._send_next()
        summed = self.comm.start_sum(torch.cat([counts, self._votes()]), "tally")()
        while self._pending:
            self._pending.pop()()
        tally = torch.cat([self._update(lr, summed[:3]), summed[3:], self._failing[None]])
        # Read a step late, so that the host never waits for the step that it has just queued.
        outcome = self.settle()
        self._unread = tally.to("cpu", non_blocking=True), None
        if tally.is_cuda:
            self._unread = self._unread[0], torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))
        return outcome

    def settle(self) -> Outcome:
        if not self._unread:
            return Outcome()
        (tally, copied), self._unread = self._unread, None
        if copied:
            copied.synchronize()
        values = tally.tolist()
        return self._outcome(values[:4], values[4:-1], values[-1])
