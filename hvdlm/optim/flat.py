"""A model's weights as one buffer and their gradients as another, so that either can be sent or copied at once."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hvdlm.roles import Role, owner_of, parts_of, role_of

#: Each weight starts on a multiple of so many elements. Compiled kernels assume 16 bytes, and caches like more.
ALIGNMENT = 64


@dataclass(frozen=True)
class Piece:
    """A weight, or a stretch of its elements."""

    name: str
    role: Role
    #: Of the whole weight.
    shape: tuple[int, ...]
    #: How many matrices of one shape are stacked in it.
    parts: int
    #: Where the whole weight begins in the flat buffers.
    offset: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, flat: Tensor) -> Tensor:
        """Its view of a flat buffer: in the weight's shape if it is whole, and else a vector."""
        view = flat[self.offset + self.start : self.offset + self.stop]
        return view.view(self.shape) if self.size == math.prod(self.shape) else view


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class FlatParameters:
    """Makes the trainable weights and their gradients views of the two buffers, in the order of the forward pass."""

    def __init__(self, model: nn.Module) -> None:
        roles = {name: role_of(model, name) for name, _ in model.named_parameters()}
        self.named = {name: weight for name, weight in model.named_parameters() if roles[name] is not Role.FROZEN}
        head = {name for name in self.named if getattr(owner_of(model, name), "role", None) is Role.HEAD}
        offsets, size = {}, 0
        for name in sorted(self.named, key=lambda name: (roles[name] is Role.TABLE, name in head)):
            offsets[name] = size
            size += aligned(self.named[name].numel())
        self._all = [
            Piece(name, roles[name], tuple(weight.shape), parts_of(model, name), offsets[name], 0, weight.numel())
            for name, weight in self.named.items()
        ]
        #: Each weight as one piece, except the table. That comes last in the buffers, after `dense_size` elements.
        self.pieces = [piece for piece in self._all if piece.role is not Role.TABLE]
        self.table = next((piece for piece in self._all if piece.role is Role.TABLE), None)
        self.dense_size = self.table.offset if self.table else size
        self.weights = next(model.parameters()).detach().new_zeros(size)
        for piece in self._all:
            weight = self.named[piece.name]
            weight.data = piece.of(self.weights).copy_(weight.detach())
        self.grads = torch.zeros_like(self.weights)  # only now, when the weights' first places are free
        for piece in self._all:
            self.named[piece.name].grad = piece.of(self.grads)

    @property
    def in_backward_order(self) -> list[Piece]:
        """As the backward pass finishes their gradients."""
        return sorted(self.pieces, key=lambda piece: -piece.offset)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {piece.name: piece.of(flat) for piece in self._all}


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(tensors, foreach=True)
