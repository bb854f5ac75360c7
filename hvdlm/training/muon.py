"""Muon's Newton-Schulz iteration. `torch.optim.Muon` always runs it in bf16, which is very slow on most CPUs."""

import torch
from torch import Tensor

_STEPS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic, steep at zero


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of [count, rows, columns] near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        return _iterate(x.bfloat16())
    return _iterate_on_gram(x) if x.shape[2] > 1.5 * x.shape[1] else _iterate(x)


def _iterate(x: Tensor) -> Tensor:
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """The same polynomial, built up on the small square `x @ x.T` and applied once. It needs fp32."""
    gram, product = x @ x.mT, None
    for step in range(_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        product = factor if product is None else factor @ product
        if step < _STEPS - 1:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ x
