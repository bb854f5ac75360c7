"""One pass's input, as tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hvdlm.data.batches import Batch, even_lengths
from hvdlm.model.kernels.attention import Move, Planned, Planner, positions_of
from hvdlm.model.kernels.loss import IGNORE


@dataclass(frozen=True)
class Packed:
    inputs: Tensor
    positions: Tensor
    targets: Tensor
    attention: Planned
    #: How many of the rows, at the end, are padding.
    padding: int = 0

    @classmethod
    def of(cls, batch: Batch, padding: int, plan: Planner) -> "Packed":
        """The padding is further sequences, no longer than the real ones, whose loss does not count."""
        lengths = np.concatenate([batch.lengths, even_lengths(padding, int(batch.lengths.max()))])
        inputs = np.pad(batch.inputs, (0, padding))
        targets = np.pad(batch.targets, (0, padding), constant_values=IGNORE)
        positions = positions_of(lengths)
        return cls(
            torch.from_numpy(inputs), torch.from_numpy(positions), torch.from_numpy(targets), plan(lengths), padding
        )

    def __len__(self) -> int:
        return len(self.inputs)

    def moved(self, move: Move) -> "Packed":
        return Packed(
            move(self.inputs), move(self.positions), move(self.targets), self.attention.moved(move), self.padding
        )
