"""Looking rows up in a large table. The plain form is `F.embedding`, whose gradient is as large as the table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def look_up(rows: Tensor, table: Tensor) -> Tensor:
    """If the table already has a gradient, as it has in our trainer, only these rows of that are touched."""
    if table.grad is None:
        return F.embedding(rows, table)
    return _LookUp.apply(rows, table)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor) -> Tensor:
        ctx.rows, ctx.table_grad = rows, table.grad
        return F.embedding(rows, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.table_grad.index_add_(0, ctx.rows.flatten(), grad.flatten(0, -2))
        return None, None
