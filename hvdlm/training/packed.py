"""One pass's input, as tensors."""

from dataclasses import dataclass, replace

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
    #: Whether it has a size that is compiled.
    static: bool = False

    @classmethod
    def of(cls, batch: Batch, padding: int, plan: Planner, static: bool) -> "Packed":
        """The padding is further sequences, no longer than the real ones, whose loss does not count."""
        lengths = np.concatenate([batch.lengths, even_lengths(padding, int(batch.lengths.max()))])
        inputs = np.pad(batch.inputs, (0, padding))
        targets = np.pad(batch.targets, (0, padding), constant_values=IGNORE)
        return cls(
            inputs=torch.from_numpy(inputs),
            positions=torch.from_numpy(positions_of(lengths)),
            targets=torch.from_numpy(targets),
            attention=plan(lengths),
            padding=padding,
            static=static,
        )

    def __len__(self) -> int:
        return len(self.inputs)

    def moved(self, move: Move) -> "Packed":
        return replace(
            self,
            inputs=move(self.inputs),
            positions=move(self.positions),
            targets=move(self.targets),
            attention=self.attention.moved(move),
        )
