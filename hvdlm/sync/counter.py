"""Counting steps whose stats are summed over the ranks, without making the host wait for the device."""

import torch
from torch import Tensor

from hvdlm.sync.device_stats import DeviceStats
from hvdlm.sync.stats import StepStats


class StepCounter:
    def __init__(self, device: torch.device) -> None:
        #: The stats of the latest step. A CUDA graph holds its address.
        self.packed = DeviceStats.of(device).pack()
        self._unread: _OnItsWayToTheHost | None = None

    def count(self, summed: DeviceStats, applied: Tensor) -> None:
        self.packed.copy_(DeviceStats.unpack(self.packed).emptied().then(summed, applied).pack())

    def end_step(self) -> StepStats:
        """The stats of the step before, so that the host never waits for the step that it has just queued."""
        stats = self.unreported()
        self._unread = _OnItsWayToTheHost(self.packed)
        return stats

    def unreported(self) -> StepStats:
        stats = self._unread.wait().stats() if self._unread else StepStats()
        self._unread = None
        return stats


class _OnItsWayToTheHost:
    def __init__(self, packed: Tensor) -> None:
        self._copy = packed.to("cpu", non_blocking=True, copy=True)
        self._copied = None
        if packed.is_cuda:
            self._copied = torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))

    def wait(self) -> DeviceStats:
        if self._copied:
            self._copied.synchronize()
        return DeviceStats.unpack(self._copy)
