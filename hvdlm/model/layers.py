"""Normalisation and position encodings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-6
THETA = 10_000.0


def _eager_on_cpu(x: Tensor) -> bool:
    """Where torch has no fused kernel and no compiler makes one, the number of passes over memory decides."""
    return x.device.type == "cpu" and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def in_place(x: Tensor) -> bool:
    """Whether results may overwrite their inputs, which no derivative needs, and so stay in the CPU's cache."""
    return _eager_on_cpu(x) and not torch.is_grad_enabled()


def inverse_rms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(EPSILON).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    """A few passes, where the CPU's composite `F.rms_norm` and its derivative make about twenty."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        scale = inverse_rms(x)
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        unit, scale, weight = ctx.saved_tensors
        product = grad * unit
        along = (product @ weight).unsqueeze(-1)
        grad_x = (grad * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale)
        return grad_x, product.flatten(0, -2).sum(0)


class RmsNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        if in_place(x):
            return (x * inverse_rms(x)).mul_(self.weight)
        if _eager_on_cpu(x):
            return _RmsNorm.apply(x, self.weight)
        return F.rms_norm(x.float(), self.weight.shape, self.weight, EPSILON).to(x.dtype)


def _angles(positions: Tensor, dim: int) -> Tensor:
    return positions[:, None] * THETA ** (torch.arange(0, dim, 2, device=positions.device) / -dim)


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    angles = _angles(positions, dim)
    return torch.cat([angles.sin(), angles.cos()], -1)


def rotations(positions: Tensor, head_dim: int) -> Tensor:
    """Cosines and sines, [tokens, 3, 1, head_dim / 2, 2]. The values' angle is zero, so one product serves all."""
    angles = _angles(positions, head_dim)
    angles = torch.stack([angles, angles, torch.zeros_like(angles)], 1).unsqueeze(2)
    return torch.stack([angles.cos(), angles.sin()], -1)


def rotate(qkv: Tensor, rotation: Tensor) -> Tensor:
    """Rotary positions on adjacent pairs of [tokens, 3, heads, head_dim], which it may overwrite."""
    pairs = qkv.unflatten(-1, (-1, 2))
    if in_place(qkv):
        torch.view_as_complex(pairs[:, :2]).mul_(torch.view_as_complex(rotation[:, :2]))
        return qkv
    if _eager_on_cpu(qkv):
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation)).flatten(-2)
    (x, y), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1).flatten(-2).to(qkv.dtype)
