"""Muon (Jordan et al., 2024): Nesterov momentum, orthogonalised by a Newton-Schulz iteration.

The update is scaled to the size of AdamW's, as in Liu et al. (arXiv 2502.16982), so one learning rate serves both.
We differ from the usual form in three ways:

- The iteration takes three steps with coefficients of their own, instead of five alike.
- A weight that stacks several matrices, such as the heads of attention, has each of them orthogonalised alone.
- The caller chooses the iteration's type. `torch.optim.Muon` always takes bf16, which is very slow on many CPUs.

The iteration needs whole matrices. ZeRO-1 therefore never cuts one (see zero_partition.py), and under FSDP an
all-to-all brings each to one rank and takes its update back (`Parameters.on_whole`).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from hvdlm.checkpoint.state import Placement
from hvdlm.common.roles import Role
from hvdlm.config.schema import OptimConfig
from hvdlm.optim.parameters import Parameters, Piece
from hvdlm.optim.rule import Rule, Update

#: Each is the quintic closest to 1 on the range that the one before leaves, widened by 2% for rounding. Together they
#: take singular values from 0.012 to 1 into 0.77 to 1.23.
_QUINTICS = [(7.8659, -21.9974, 15.6024), (3.495, -2.5206, 0.4826), (2.5316, -1.8124, 0.4092)]
#: A matrix that is this many times as wide as it is high costs less when the steps are taken on its Gram matrix.
_WIDE = 1.5
#: In 16 bits, the rounding of a smaller Gram matrix does not even out, so each step forms a new one.
_ROWS_TO_EVEN_OUT = 64
_BAND = 128  # rows
_WITHOUT_MOMENTUM: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False, "maximize": False, "fused": True}

LookAhead = Callable[[Tensor, Tensor, Tensor, Tensor, float], None]


def takes_muon(piece: Piece, config: OptimConfig) -> bool:
    return config.name == "muon" and piece.role is Role.MATRIX


def update_flops(piece: Piece) -> int:
    rows, columns = piece.part_shape
    return piece.size // (rows * columns) * _newton_schulz_flops(rows, columns)


def look_ahead(grad: Tensor, momentum: Tensor, divisor: Tensor, finite: Tensor, beta: float) -> None:
    """Add the gradient to the momentum, and overwrite it with Nesterov's look ahead. Compiled, it is one kernel."""
    grad.div_(divisor).nan_to_num_(0, 0, 0)
    momentum.lerp_(grad, (1 - beta) * finite)
    grad.lerp_(momentum, beta)


class Muon(Rule):
    """For matrices of one shape, which are orthogonalised together, in `dtype`."""

    def __init__(
        self,
        parameters: Parameters,
        pieces: Sequence[Piece],
        config: OptimConfig,
        placement: Placement,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(parameters, pieces, config, placement)
        self._dtype = dtype
        self._parameters = parameters
        self._momentum = self.weights[0].new_zeros(len(pieces), *self.weights[0].shape)
        self.hold("momentum", self._momentum.unbind())
        self.look_ahead: LookAhead = look_ahead

    @property
    def size(self) -> int:
        return self._momentum.numel()

    def step(self, update: Update) -> None:
        beta = self.config.momentum or 0.0
        change = torch.stack(self.grads)
        # Flat and detached from their shapes, all stacks take the same compiled kernel.
        flat = change.flatten().detach(), self._momentum.flatten().detach()
        self.look_ahead(*flat, update.divisor, update.finite, beta)
        rows, columns = self.pieces[0].shape
        change = self._parameters.on_whole(change, rows, self._orthogonalized)
        # This is about the size of an AdamW update, so that one learning rate serves both.
        size = 0.2 * max(rows // self.pieces[0].parts, columns) ** 0.5
        # A step of SGD along the change decays and moves the weights in one pass over them.
        terms: dict[str, Any] = {"lr": update.lr * size, "weight_decay": self.decay / size, "found_inf": update.skipped}
        sgd(self.weights, list(change.unbind()), [None] * len(change), **terms, **_WITHOUT_MOMENTUM)

    def _orthogonalized(self, stack: Tensor) -> Tensor:
        parts = stack.view(-1, *self.pieces[0].part_shape)
        parts.copy_(newton_schulz(parts, self._dtype))
        return stack


def newton_schulz(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of [count, rows, columns] near 1. The products and the result are in `dtype`.

    Each step applies an odd quintic to them, as `(a + b G + c G²) X` with the Gram matrix `G = X Xᵀ`.
    """
    _, rows, columns = matrices.shape
    if rows > columns:
        return newton_schulz(matrices.mT, dtype).mT
    x = matrices.to(dtype)
    gram = _symmetric_product(x, x.mT)
    # This bounds the largest singular value more tightly than the norm of x does.
    bound = torch.linalg.matrix_norm(gram, keepdim=True, dtype=torch.float32).clamp(min=1e-18)
    gram /= bound

    first, *others = _QUINTICS
    factor = _factor(gram, first)
    unapplied = factor * bound.rsqrt().to(dtype)
    for step, quintic in enumerate(others, 2):
        # The first step magnifies the rounding of the Gram matrix 60 times. In 16 bits, the second needs a new one.
        is_gram_exact = dtype == torch.float32 or (step > 2 and rows >= _ROWS_TO_EVEN_OUT)
        if columns > _WIDE * rows and is_gram_exact:
            gram = _symmetric_product(_symmetric_product(factor, gram), factor)
            factor = _factor(gram, quintic)
            unapplied = _symmetric_product(factor, unapplied)
        else:
            x = unapplied @ x
            gram = _symmetric_product(x, x.mT)
            unapplied = factor = _factor(gram, quintic)
    return unapplied @ x


def _factor(gram: Tensor, quintic: tuple[float, float, float]) -> Tensor:
    a, b, c = quintic
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, which must be symmetric. On a CPU, a large one takes little over half of the work."""
    count, size, _ = left.shape
    if not (left.is_cpu and left.dtype == torch.float32 and size >= 3 * _BAND):
        return left @ right
    result = left.new_empty(count, size, size)
    for start in range(0, size, _BAND):
        stop = start + _BAND
        band = left[:, start:stop] @ right[:, :, start:]  # from the diagonal on
        result[:, start:, start:stop] = band.mT
        result[:, start:stop, start:] = band
    return result


def _newton_schulz_flops(rows: int, columns: int) -> int:
    """In float32. In 16 bits, a wide matrix takes somewhat more."""
    short, long = sorted((rows, columns))
    steps = len(_QUINTICS)
    if long > _WIDE * short:
        return 4 * short**2 * long + (4 * steps - 3) * 2 * short**3
    return steps * (4 * short**2 * long + 2 * short**3)
