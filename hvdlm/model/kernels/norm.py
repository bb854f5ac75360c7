"""RMSNorm over the last axis."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdlm.model.kernels.eager import eager_on_cpu, in_place


def plain_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if in_place(x):
        return (x * inverse_rms(x, epsilon)).mul_(weight)
    if eager_on_cpu(x):
        return _RmsNorm.apply(x, weight, epsilon)
    return plain_rms_norm(x, weight, epsilon)


def inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    return mean_square.add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    """A few passes, where the CPU's composite `F.rms_norm` and its derivative make about twenty."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = inverse_rms(x, epsilon)
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        product = grad * unit
        along = (product @ weight).unsqueeze(-1)
        grad_x = (grad * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale)
        return grad_x, product.flatten(0, -2).sum(0), None
