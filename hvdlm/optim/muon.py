"""Muon: momentum, made orthogonal. `torch.optim.Muon` always iterates in bf16, which is very slow on many CPUs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdlm.checkpoint.state import Placement
from hvdlm.config import OptimConfig
from hvdlm.optim.flat import FlatParameters, Piece
from hvdlm.optim.rule import Rule, Update
from hvdlm.roles import Role

_STEPS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315  # Keller Jordan's quintic, steep at zero
_BAND = 64  # rows


def takes_muon(piece: Piece, config: OptimConfig) -> bool:
    return config.name == "muon" and piece.role is Role.MATRIX


class Muon(Rule):
    """For whole matrices of one shape, which are orthogonalised together, in `dtype`."""

    def __init__(
        self,
        flat: FlatParameters,
        pieces: Sequence[Piece],
        config: OptimConfig,
        placement: Placement,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(flat, pieces, config, placement)
        self._dtype = dtype
        self._momentum = flat.weights.new_zeros(len(pieces), *pieces[0].shape)
        self.hold("momentum", self._momentum.unbind())

    def step(self, update: Update) -> None:
        beta = self.config.momentum or 0.0
        lr = update.lr * update.finite
        grad = torch.stack(self.grads).div_(update.divisor).nan_to_num_(0, 0, 0)
        self._momentum.lerp_(grad, (1 - beta) * update.finite)
        direction = orthogonalize(grad.lerp_(self._momentum, beta), self._dtype)
        # Scaled to the size of an AdamW update, so that one learning rate serves both.
        change = direction.float().mul_(lr * 0.2 * max(direction.shape[1:]) ** 0.5)
        torch._foreach_mul_(self.weights, 1 - lr * self.decay)
        torch._foreach_sub_(self.weights, change.contiguous().unbind())


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of each of [count, rows, columns] near 1, by a Newton-Schulz iteration."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalize(matrices.mT, dtype).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    if dtype == torch.float32 and columns > 1.5 * rows:
        return _iterate_on_gram(x)
    return _iterate(x.to(dtype))


def _iterate(x: Tensor) -> Tensor:
    for _ in range(_STEPS):
        gram = _symmetric_product(x, x.mT)
        x = torch.baddbmm(x, _polynomial(gram), x, beta=_A)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """The same polynomial, built up on the small square `x @ x.T` and applied once. It needs fp32."""
    gram = _symmetric_product(x, x.mT)
    product = None
    for step in range(_STEPS):
        factor = _polynomial(gram)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        product = factor if product is None else factor @ product
        if step < _STEPS - 1:
            gram = _symmetric_product(factor @ gram, factor)
    assert product is not None
    return product @ x


def _polynomial(gram: Tensor) -> Tensor:
    if not _worth_halving(gram):
        return torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    return _symmetric_product(gram, gram).mul_(_C).add_(gram, alpha=_B)


def _worth_halving(left: Tensor) -> bool:
    """Elsewhere the products are so fast that the copies cost more than they save."""
    return left.is_cpu and left.dtype == torch.float32 and left.shape[1] >= 6 * _BAND


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, which must be symmetric, with little over half of the work."""
    if not _worth_halving(left):
        return left @ right
    count, size, _ = left.shape
    result = left.new_empty(count, size, size)
    for start in range(0, size, _BAND):
        stop = start + _BAND
        band = left[:, start:stop] @ right[:, :, start:]  # from the diagonal on
        result[:, start:, start:stop] = band.mT
        result[:, start:stop, start:] = band
    return result


def iteration_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return _STEPS * (4 * short**2 * long + 2 * short**3)
