"""The operations between a block's matrix products: RMSNorm, rotary positions (RoPE) and SwiGLU.

Each has its plain form first, which is what a compiler sees. An eager CPU takes forms of the norm and of RoPE that
pass over memory less often, which tools/bench/kernels.py times. An eager GPU takes a SwiGLU that keeps less memory,
and a GPU's compiler gets QK-norm and RoPE as one function.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: By their size in bytes.
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def eager_on_cpu(x: Tensor) -> bool:
    """Where torch has no fused kernel and no compiler makes one, the number of passes over memory decides."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def plain_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if eager_on_cpu(x) and torch.is_grad_enabled():  # its gain is in the derivative
        return _RmsNorm.apply(x, weight, epsilon)
    return plain_rms_norm(x, weight, epsilon)


class _RmsNorm(torch.autograd.Function):
    """A few passes, where the CPU's composite `F.rms_norm` and its derivative make about twenty."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        scale = mean_square.add_(epsilon).rsqrt_()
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


def plain_swiglu(x: Tensor) -> Tensor:
    """From [tokens, 2 * ffn_dim] to [tokens, ffn_dim]. The gate's channels come first."""
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def swiglu(x: Tensor) -> Tensor:
    return plain_swiglu(x) if x.is_cpu or torch.compiler.is_compiling() else RecomputingSwiglu.apply(x)


class RecomputingSwiglu(torch.autograd.Function):
    """Saves memory: it computes the gate's activation again, and writes the gradient's halves into their place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return plain_swiglu(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate, value = x.chunk(2, -1)
        result = torch.empty_like(x)
        grad_gate, grad_value = result.chunk(2, -1)
        torch.mul(grad, value, out=grad_gate)
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        torch.mul(grad, F.silu(gate), out=grad_value)
        return result


def plain_rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn adjacent pairs of the channels of `x`, which is [tokens, heads, head_dim].

    `rotation` is [tokens, 1, head_dim / 2, 2]: cosines and sines.
    """
    first, second = _pairs(x).unbind(-1)
    cos, sin = rotation.unbind(-1)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], -1)
    return turned.flatten(-2).to(x.dtype)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    if not eager_on_cpu(x):
        return plain_rotate(x, rotation)
    points = torch.view_as_complex(_pairs(x))
    turns = torch.view_as_complex(rotation)
    return torch.view_as_real(points * turns).flatten(-2)


def in_one_pass(
    heads: Tensor, counts: list[int], q_weight: Tensor, k_weight: Tensor, epsilon: float, rotation: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For a GPU's compiler: split `heads` by `counts` into q, k and v, and norm and rotate the first two."""
    return _InOnePass.apply(heads, counts, q_weight, k_weight, epsilon, rotation)


class _InOnePass(torch.autograd.Function):
    """Each pair of channels is read and written as one integer of twice the width.

    A kernel then moves whole vectors, which it cannot do with a stride of two.
    """

    @staticmethod
    def forward(
        ctx: Any, heads: Tensor, counts: list[int], q_weight: Tensor, k_weight: Tensor, epsilon: float, rotation: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype = heads.dtype
        q, k, _ = _as_integers(heads).split(counts, dim=1)
        q, q_scale = _forward(q, q_weight, epsilon, rotation, dtype)
        k, k_scale = _forward(k, k_weight, epsilon, rotation, dtype)
        ctx.save_for_backward(heads, q_weight, k_weight, q_scale, k_scale, rotation)
        ctx.counts = counts
        return q.view(dtype), k.view(dtype), heads.split(counts, dim=1)[2]

    @staticmethod
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        heads, q_weight, k_weight, q_scale, k_scale, rotation = ctx.saved_tensors
        q, k, _ = _as_integers(heads).split(ctx.counts, dim=1)
        grad_q, grad_q_weight = _backward(grad_q, q, q_weight, q_scale, rotation)
        grad_k, grad_k_weight = _backward(grad_k, k, k_weight, k_scale, rotation)
        grad_heads = torch.cat([grad_q, grad_k, _as_integers(grad_v)], dim=1).view(heads.dtype)
        return grad_heads, None, grad_q_weight, grad_k_weight, None, None


def _forward(x: Tensor, weight: Tensor, epsilon: float, rotation: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From integers to integers, and the norm's scale."""
    even, odd = _unpacked(x, dtype)
    even_weight, odd_weight = _even_and_odd(weight)
    cos, sin = _even_and_odd(rotation.flatten(-2))
    scale = ((even.square() + odd.square()).mean(-1, keepdim=True) / 2 + epsilon).rsqrt()
    even, odd = even * even_weight * scale, odd * odd_weight * scale
    return _packed(even * cos - odd * sin, even * sin + odd * cos, dtype), scale


def _backward(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, in integers like `x` itself, and that of the weight."""
    even, odd = (part * scale for part in _unpacked(x, grad.dtype))
    even_weight, odd_weight = _even_and_odd(weight)
    cos, sin = _even_and_odd(rotation.flatten(-2))
    grad_even, grad_odd = _even_and_odd(grad)
    grad_even, grad_odd = grad_even * cos + grad_odd * sin, grad_odd * cos - grad_even * sin
    grad_weight = torch.stack([(grad_even * even).sum((0, 1)), (grad_odd * odd).sum((0, 1))], -1)

    grad_even, grad_odd = grad_even * even_weight, grad_odd * odd_weight
    along = (grad_even * even + grad_odd * odd).mean(-1, keepdim=True) / 2
    grad_x = _packed((grad_even - even * along) * scale, (grad_odd - odd * along) * scale, grad.dtype)
    # This changes no value, since -1 is a pair of NaNs. But Inductor joins q, k and v in the kernels that make them
    # only if their last operation reads a reduction.
    return torch.where(along.isnan(), -1, grad_x), grad_weight.flatten()


def _even_and_odd(x: Tensor) -> tuple[Tensor, Tensor]:
    return _unpacked(_as_integers(x), x.dtype)


def _as_integers(x: Tensor) -> Tensor:
    return x.contiguous().view(_INTEGERS[2 * x.dtype.itemsize])


def _unpacked(pairs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The even and the odd channels, in float32."""
    if dtype == torch.bfloat16:  # the upper half of a float32. With no narrow step, the compiler saves no copy
        return (pairs << 16).view(torch.float32), (pairs & -(2**16)).view(torch.float32)
    single, bits = _INTEGERS[dtype.itemsize], 8 * dtype.itemsize
    low, high = pairs.to(single), (pairs >> bits).to(single)
    return low.view(dtype).float(), high.view(dtype).float()


def _packed(even: Tensor, odd: Tensor, dtype: torch.dtype) -> Tensor:
    single, double, bits = _INTEGERS[dtype.itemsize], _INTEGERS[2 * dtype.itemsize], 8 * dtype.itemsize
    low, high = (part.to(dtype).view(single).to(double) for part in (even, odd))
    return (high << bits) | (low & (2**bits - 1))


def _pairs(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2))
