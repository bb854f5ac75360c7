"""Causal attention inside each of many packed sequences.

An attention is a function from a layer's [tokens, 3, heads, head_dim] and its index to [tokens, dim]. Its
indices are made on the host, by NumPy, so that no step waits for the device.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

log = logging.getLogger(__name__)

Attention = Callable[[Tensor, int], Tensor]
Move = Callable[[Tensor], Tensor]


class _Spread(torch.autograd.Function):
    """Packed rows to padded ones. Padding gets no gradient, so the derivative is a gather too, not a scatter."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, padded: Tensor, packed: Tensor) -> Tensor:
        ctx.packed = packed
        return rows.index_select(0, padded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.contiguous().index_select(0, ctx.packed), None, None


@dataclass(frozen=True)
class Grouped:
    """Plain SDPA on a few groups of similar length. Padding follows its sequence, where causality hides it."""

    shapes: list[tuple[int, int]]
    #: The packed row for each padded place, and a padded place for each packed row.
    padded: Tensor
    packed: Tensor

    @classmethod
    def plan(cls, lengths: NDArray[np.int64], slack: int, rows: NDArray[np.int64] | None = None) -> "Grouped":
        """A group ends before its padding exceeds `slack` tokens, about the cost of another call.

        `rows` maps each token of each sequence to its packed row. Sequences may share rows, but not in training.
        """
        order = np.argsort(-lengths, kind="stable")
        shapes: list[tuple[int, int]] = []
        waste = 0
        for length in lengths[order].tolist():
            if shapes and (waste := waste + shapes[-1][1] - length) <= slack:
                shapes[-1] = shapes[-1][0] + 1, shapes[-1][1]
            else:
                shapes.append((1, length))
                waste = 0
        widths = np.repeat([width for _, width in shapes], [count for count, _ in shapes])
        sequence = np.repeat(order, widths)
        position = positions_of(widths)
        real = position < lengths[sequence]
        padded = (lengths.cumsum() - lengths)[sequence] + np.where(real, position, 0)
        if rows is not None:
            padded = rows[padded]
        packed = np.empty(padded.max() + 1, np.int64)
        packed[padded[real]] = np.flatnonzero(real)
        return cls(shapes, torch.from_numpy(padded), torch.from_numpy(packed))

    def moved(self, move: Move) -> "Grouped":
        return replace(self, padded=move(self.padded), packed=move(self.packed))

    def __call__(self, qkv: Tensor, layer: int) -> Tensor:
        groups = _Spread.apply(qkv, self.padded, self.packed).split([count * width for count, width in self.shapes])
        results = []
        for group, shape in zip(groups, self.shapes, strict=True):
            q, k, v = (part.transpose(1, 2) for part in group.unflatten(0, shape).unbind(2))
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            results.append(attended.transpose(1, 2).reshape(len(group), -1))
        return F.embedding(self.packed, torch.cat(results))


@dataclass(frozen=True)
class Varlen:
    """FlashAttention's kernel for packed sequences: one call and no padding, on Ampere or later, in 16 bits."""

    bounds: Tensor
    longest: int

    @classmethod
    def plan(cls, lengths: NDArray[np.int64]) -> "Varlen":
        return cls(torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)), int(lengths.max()))

    def moved(self, move: Move) -> "Varlen":
        return replace(self, bounds=move(self.bounds))

    def __call__(self, qkv: Tensor, layer: int) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        q, k, v = qkv.unbind(1)
        result = varlen_attn(q, k, v, self.bounds, self.bounds, self.longest, self.longest, window_size=(-1, 0))
        assert isinstance(result, Tensor)
        return result.flatten(1)


def positions_of(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """0, 1, 2, ... within each sequence."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def group_slack(device: torch.device) -> int:
    return 48 if device.type == "cpu" else 2048


def choose_kernel(
    device: torch.device, dtype: torch.dtype, head_dim: int
) -> Callable[[NDArray[np.int64]], Grouped | Varlen]:
    """The fastest attention that works here, as a function from lengths to its plan."""
    if device.type == "cuda" and dtype != torch.float32 and varlen_works(device, dtype, head_dim):
        return Varlen.plan
    return lambda lengths: Grouped.plan(lengths, group_slack(device))


@cache
def varlen_works(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Try it against plain SDPA: its signature and its limits change between releases of torch."""
    lengths = np.array([70, 5, 1])
    qkv = torch.randn(76, 3, 2, head_dim, generator=torch.Generator().manual_seed(0)).to(device, dtype).requires_grad_()
    try:
        results = []
        for plan in (Varlen.plan(lengths), Grouped.plan(lengths, 0)):
            with torch.enable_grad():
                attended = plan.moved(lambda tensor: tensor.to(device))(qkv, 0)
                results.append((attended, *torch.autograd.grad(attended.float().square().sum(), qkv)))
        torch.testing.assert_close(*results, atol=0.15, rtol=0.05)
    except Exception as error:
        log.warning("variable-length attention does not work here (%.100s); using plain SDPA", error)
        return False
    return True
