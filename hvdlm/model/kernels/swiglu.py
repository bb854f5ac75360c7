"""The gated activation, from [tokens, 2 * ffn_dim] to [tokens, ffn_dim]. The gate's channels come first."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdlm.model.kernels.eager import in_place


def plain_swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def swiglu(x: Tensor) -> Tensor:
    """May overwrite `x`."""
    if in_place(x):
        gate, value = x.chunk(2, -1)
        return F.silu(gate, inplace=True).mul_(value)
    return plain_swiglu(x) if torch.compiler.is_compiling() else _Swiglu.apply(x)


class _Swiglu(torch.autograd.Function):
    """Writes both halves of the gradient into their place, where autograd would make and then join them.

    A CPU keeps the gate's activation, to save time. A GPU computes it again, to save memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        opening = F.silu(gate)
        ctx.save_for_backward(x, opening if x.is_cpu else None)
        return opening * value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, opening = ctx.saved_tensors
        gate, value = x.chunk(2, -1)
        result = torch.empty_like(x)
        grad_gate, grad_value = result.chunk(2, -1)
        torch.mul(grad, value, out=grad_gate)
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        torch.mul(grad, F.silu(gate) if opening is None else opening, out=grad_value)
        return result
