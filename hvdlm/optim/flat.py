"""A model's weights as one buffer and their gradients as another, so that either can be sent or copied at once."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

#: Each weight starts on a multiple of so many elements. Compiled kernels assume 16 bytes, and caches like more.
ALIGNMENT = 64


@dataclass(frozen=True)
class Piece:
    """A weight, or a stretch of its elements."""

    name: str
    #: Of the whole weight.
    shape: tuple[int, ...]
    #: Where the whole weight begins in the flat buffers.
    offset: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    def of(self, flat: Tensor) -> Tensor:
        """Its view of a flat buffer: in the weight's shape if it is whole, and else a vector."""
        view = flat[self.offset + self.start : self.offset + self.stop]
        return view.view(self.shape) if self.size == math.prod(self.shape) else view


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class FlatParameters:
    """Makes the weights and their gradients views of the two buffers, in the order of the forward pass."""

    def __init__(self, model: nn.Module) -> None:
        self.named = dict(model.named_parameters())
        offsets, size = {}, 0
        # torch lists a module's own parameters first, but the model's own are its output layer.
        for name in sorted(self.named, key=lambda name: "." not in name):
            offsets[name] = size
            size += aligned(self.named[name].numel())
        #: Each weight as one piece.
        self.pieces = [Piece(name, tuple(w.shape), offsets[name], 0, w.numel()) for name, w in self.named.items()]
        self.weights = next(model.parameters()).detach().new_zeros(size)
        self.grads = torch.zeros_like(self.weights)
        for piece in self.pieces:
            weight = self.named[piece.name]
            weight.data = piece.of(self.weights).copy_(weight.detach())
            weight.grad = piece.of(self.grads)

    @property
    def in_backward_order(self) -> list[Piece]:
        """As the backward pass finishes their gradients."""
        return sorted(self.pieces, key=lambda piece: -piece.offset)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {piece.name: piece.of(flat) for piece in self.pieces}


def total_norm(tensors: Iterable[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(tensors, foreach=True)
