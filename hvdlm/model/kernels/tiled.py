"""Attention with several short sequences in one row of a GPU kernel's tile, kept apart by a mask.

The other kernels give each sequence a tile of its own, of which a sentence of 23 tokens uses a thirtieth.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hvdlm.model.kernels.attention import Lengths, Move, attend
from hvdlm.model.kernels.grouped import Group, Layout, cut_groups

TILE = 128


@dataclass(frozen=True)
class Tiled:
    #: The sequences beyond a tile, as `Grouped` has them, and then one group of tiles.
    layout: Layout
    #: [tiles, TILE]: which sequence each place belongs to.
    owners: Tensor
    dtype: torch.dtype

    @classmethod
    def plan(cls, lengths: Lengths, slack: int, dtype: torch.dtype) -> "Tiled":
        order = np.argsort(-lengths, kind="stable")
        long, short = np.split(lengths[order], [np.count_nonzero(lengths > TILE)])
        groups = cut_groups(long, slack)
        widths = _widths_in_tiles(short)
        owners = np.repeat(np.arange(len(short), dtype=np.int32), widths).reshape(-1, TILE)
        all_widths = np.concatenate([Group.widths(groups), widths])
        tiles = [Group(len(owners), TILE)] if len(owners) else []
        return cls(Layout.plan(lengths, order, all_widths, groups + tiles), torch.from_numpy(owners), dtype)

    def moved(self, move: Move) -> "Tiled":
        return Tiled(self.layout.moved(move), move(self.owners), self.dtype)

    @cached_property
    def _mask(self) -> Tensor:
        """[tiles, 1, TILE, TILE], added to the logits. It is made on the device, once for all layers."""
        visible = (self.owners[:, None, :, None] == self.owners[:, None, None, :]).tril()
        return torch.zeros_like(visible, dtype=self.dtype).masked_fill_(~visible, -torch.inf)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        groups = self.layout.spread(q, k, v)
        tiles = [groups.pop()] if len(self.owners) else []
        results = [attend(*group) for group in groups] + [attend(*group, self._mask) for group in tiles]
        return self.layout.collect(results)


def _widths_in_tiles(lengths: Lengths) -> Lengths:
    """Each tile takes the next sequences that fit, and the last of them is padded to its end."""
    widths = lengths.copy()
    ends = lengths.cumsum()
    used = 0
    while len(ends) and used < ends[-1]:
        last = int(np.searchsorted(ends, used + TILE, side="right")) - 1
        widths[last] += used + TILE - ends[last]
        used = int(ends[last])
    return widths
