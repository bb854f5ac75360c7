"""Summing a lookup table over the ranks, where each rank has changed only a few of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdlm.cluster.communicator import Communicator, Pending
from hvdlm.sync.compression import Quantizer
from hvdlm.sync.sums import ExactSum, Sum, rounded_sum

#: The rows differ from one sum to the next, so nothing makes up for a rounding, and it must be finer than the others'.
_FEWEST_BITS = 4
_BLOCK = 64


@dataclass(frozen=True)
class Used:
    """The distinct rows that this rank changes, on the host."""

    rows: Tensor
    #: No rank has more. All ranks give the same number.
    most: int
    #: Then the table is emptied, since a model would learn to copy from one that has seen its sentences before.
    begins_epoch: bool = False

    @classmethod
    def joined(cls, steps: Sequence["Used"], table_rows: int) -> "Used":
        rows = torch.cat([step.rows for step in steps]).unique()
        return cls(rows, min(sum(step.most for step in steps), table_rows))


class RowSum:
    """All ranks call `announce`, `send` and `finish`, in that order, and may compute in between."""

    _announced: Pending
    _sum: Sum
    _table: Tensor
    _rows: Tensor

    def __init__(self, comm: Communicator, bits: int | None = None) -> None:
        """Without `bits` the sum is exact."""
        self._comm = comm
        self._quantizer = Quantizer(max(bits, _FEWEST_BITS), _BLOCK) if bits else None

    def announce(self, used: Used) -> None:
        message = F.pad(used.rows.int(), (0, used.most - len(used.rows)), value=-1)
        self._announced = self._comm.start_gather(message, "table.rows")

    def send(self, table: Tensor) -> None:
        """`table` must be zero outside the rows that this rank has announced."""
        announced = self._announced()
        self._table = table
        self._rows = on_device(announced[announced >= 0].unique().long(), table.device)
        if self._comm.size > 1:
            values = table.index_select(0, self._rows).flatten()
            quantizer = self._quantizer
            self._sum = (
                rounded_sum(self._comm, "table", quantizer, values) if quantizer else ExactSum(self._comm, "table")
            )
            self._sum.start(values)

    def finish(self) -> Tensor:
        """Leave the sum in the table, and return the rows that any rank has changed."""
        if self._comm.size > 1:
            self._sum.relay()
            self._table.index_copy_(0, self._rows, self._sum.finish().view(len(self._rows), -1))
        return self._rows


def on_device(rows: Tensor, device: torch.device) -> Tensor:
    """The host does not wait for the copy."""
    return rows.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else rows
