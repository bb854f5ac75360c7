"""Where a rank's time and memory go."""

import resource
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hvdlm.cluster.communicator import Communicator
from hvdlm.training.feed import Work
from hvdlm.training.state import Totals

#: Dense 16-bit TFLOP/s by NVIDIA's data sheets. The first name found in the device's counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "V100-SXM": 125}


def peak_flops(device_name: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if name in device_name), None)


@dataclass
class _Usage:
    seconds: float = 0.0
    data: float = 0.0
    waited: float = 0.0
    tokens: int = 0
    padding: int = 0
    all_tokens: int = 0


class Meter:
    """Counts training only: `restart` drops what evaluation and saving have taken since the last `lap`."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self._comm, self._device = comm, device
        self._usage = _Usage()
        self.restart()

    def restart(self) -> None:
        self._last = self._now()

    def _now(self) -> tuple[float, float, int, int]:
        return time.perf_counter(), self._comm.waited(), self._comm.bytes_sent, self._comm.collectives

    def timed(self, feed: Iterable[Work]) -> Iterator[Work]:
        asked = time.perf_counter()
        for work in feed:
            self._usage.data += time.perf_counter() - asked
            self._usage.tokens += work.tokens
            self._usage.padding += work.padding
            self._usage.all_tokens += work.step.tokens
            yield work
            asked = time.perf_counter()

    def lap(self) -> Totals:
        before, now = self._last, self._now()
        self._last = now
        self._usage.seconds += now[0] - before[0]
        self._usage.waited += now[1] - before[1]
        return Totals(seconds=now[0] - before[0], bytes_sent=now[2] - before[2], collectives=now[3] - before[3])

    def usage(self) -> dict[str, Any]:
        """Since the last call: the tokens of all ranks, and where this rank's time went."""
        usage, self._usage = self._usage, _Usage()
        data, waited = (min(1.0, part / usage.seconds) for part in (usage.data, usage.waited))
        if self._device.type == "cuda":
            memory = torch.cuda.max_memory_allocated(self._device)
        else:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return {
            "tokens": usage.all_tokens,
            "tokens_per_second": usage.all_tokens / usage.seconds,
            "data_share": data,
            "compute_share": max(0.0, 1 - data - waited),
            "wait_share": waited,
            "padding_share": usage.padding / max(1, usage.tokens + usage.padding),
            "peak_memory_bytes": memory,
        }
