"""What AdamW, Muon and SGD have in common.

A new optimizer implements `Rule`, and gets a branch in `optimizer.make_rules`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hvdlm.checkpoint.state import Placement, StateEntry
from hvdlm.common.roles import Role
from hvdlm.config.schema import OptimConfig
from hvdlm.optim.parameters import Parameters, Piece

#: Beside Muon, these roles learn at a multiple of `optim.lr`. See docs/benchmarks.md.
_FASTER = {Role.LOOKUP: 6.0, Role.HEAD: 2.0}


@dataclass(frozen=True)
class Update:
    """One step's terms. The tensors are scalars on the device, which a rule must not read back."""

    #: In a CUDA graph it is a tensor, since a number would be recorded.
    lr: float | Tensor
    #: Gradients are divided by it, which clips them and undoes the loss scale.
    divisor: Tensor
    #: If false, the step must change nothing.
    finite: Tensor

    @cached_property
    def skipped(self) -> Tensor:
        """1 or 0, as torch's fused kernels want it."""
        return (~self.finite).float()


class Rule(ABC):
    """Updates some pieces of the weights, all of one role, and owns their state."""

    def __init__(
        self, parameters: Parameters, pieces: Sequence[Piece], config: OptimConfig, placement: Placement
    ) -> None:
        self.config = config
        self.pieces = pieces
        self.placement = placement
        role = pieces[0].role
        self.rate = _FASTER.get(role, 1.0) if config.name == "muon" else 1.0
        self.weights = [parameters.weight_of(piece) for piece in pieces]
        self.grads = [parameters.grad_of(piece) for piece in pieces]
        self.entries: list[StateEntry] = []

    @property
    def decay(self) -> float:
        """A higher rate does not decay a weight any faster."""
        return 0.0 if self.pieces[0].role is Role.VECTOR else (self.config.weight_decay or 0.0) / self.rate

    @abstractmethod
    def step(self, update: Update) -> None: ...

    def hold(self, kind: str, tensors: Sequence[Tensor]) -> None:
        """Declare state that has an element for each of a piece's."""
        for piece, tensor in zip(self.pieces, tensors, strict=True):
            self.entries.append(StateEntry(f"{kind}/{piece.name}", tensor, self.placement, piece.shape, piece.start))

    def new_state(self, kind: str) -> list[Tensor]:
        tensors = [torch.zeros_like(weight) for weight in self.weights]
        self.hold(kind, tensors)
        return tensors
