"""Causal attention inside each of many packed sequences.

An attention takes a layer's q of [tokens, heads, head_dim], its k and v of [tokens, kv_heads, head_dim] and its index,
and returns [tokens, heads * head_dim]. `Plain` is the obvious one. The faster ones are planned for a pass's lengths,
in a way that makes no step wait for the device.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]
Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Plain:
    """One call for each sequence."""

    lengths: list[int]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        results = []
        for sequence in zip(q.split(self.lengths), k.split(self.lengths), v.split(self.lengths), strict=True):
            batch_of_one = [part[None] for part in sequence]
            results.append(attend(*batch_of_one))
        return torch.cat(results)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """From [batch, length, heads, head_dim] to [batch * length, heads * head_dim]. With no mask it is causal."""
    if q.is_cpu and q.dtype == torch.bfloat16:  # at a sentence's length, torch's bf16 kernel is four times as slow
        with torch.autocast("cpu", enabled=False):
            return attend(q.float(), k.float(), v.float(), mask).bfloat16()
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    shared = q.shape[1] // k.shape[1]
    if shared > 1 and q.is_cuda:  # the kernel that takes masks, float32 and older cards has no grouped heads
        k = k.repeat_interleave(shared, dim=1)
        v = v.repeat_interleave(shared, dim=1)
    with _without_cudnn(q):
        grouped = q.shape[1] != k.shape[1]
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)


def _without_cudnn(q: Tensor) -> AbstractContextManager[object]:
    """cuDNN, which torch prefers on some cards, builds a plan for each new shape, and ours vary with each batch."""
    if not q.is_cuda:
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
