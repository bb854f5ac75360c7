"""Muon: momentum, made orthogonal. `torch.optim.Muon` always iterates in bf16, which is very slow on many CPUs."""

from collections.abc import Sequence

import torch

from hvdlm.checkpoint.state import Placement
from hvdlm.config import OptimConfig
from hvdlm.optim import orthogonal
from hvdlm.optim.flat import FlatParameters, Piece
from hvdlm.optim.rule import Rule, Update
from hvdlm.roles import Role


def takes_muon(piece: Piece, config: OptimConfig) -> bool:
    return config.name == "muon" and piece.role is Role.MATRIX


def update_flops(piece: Piece) -> int:
    rows, columns = piece.shape
    return piece.parts * orthogonal.flops(rows // piece.parts, columns)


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
        change = grad.lerp_(self._momentum, beta)  # Nesterov's look ahead
        parts = change.view(len(change) * self.pieces[0].parts, -1, change.shape[2])
        # This is about the size of an AdamW update, so that one learning rate serves both.
        size = 0.2 * max(parts.shape[1:]) ** 0.5
        parts.copy_(orthogonal.orthogonalize(parts, self._dtype)).mul_(lr * size)
        torch._foreach_mul_(self.weights, 1 - lr * self.decay)
        torch._foreach_sub_(self.weights, change.unbind())
