"""Attention for scoring, among sequences that share their prefixes. Each distinct prefix is one packed row.

The rows are the prefix tree's nodes in depth-first order. All that a block of consecutive rows can see is therefore
the block itself and the path down to its first row. Each row is a query once, however many sequences share it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvdlm.model.attention import Move, positions_of

_BLOCK = 32


class _Blocks(NamedTuple):
    """Blocks whose paths are about equally long."""

    rows: Tensor
    #: Each key's and value's place among a layer's 3 * rows vectors.
    places: Tensor
    #: [blocks, 1, _BLOCK, keys], added to the logits.
    mask: Tensor


@dataclass(frozen=True)
class PrefixTree:
    groups: list[_Blocks]

    @classmethod
    def plan(cls, lengths: NDArray[np.int64], rows: NDArray[np.int64]) -> "PrefixTree":
        """`rows` maps each token of each sequence to its packed row."""
        count = int(rows.max()) + 1  # as a key, this row stands for padding
        token_of, last_seer = np.empty(count, np.int64), np.zeros(count + 1, np.int64)
        token_of[rows] = np.arange(len(rows))
        np.maximum.at(last_seer, rows, np.repeat(rows[lengths.cumsum() - 1], lengths))
        blocks = np.arange(0, count, _BLOCK)[:, None] + np.arange(_BLOCK)
        firsts = token_of[blocks[:, :1]]
        depths = positions_of(lengths)[firsts]
        widths = -(-depths[:, 0] // _BLOCK) * _BLOCK
        groups = []
        for width in np.unique(widths):
            mine, back = widths == width, np.arange(width) + 1
            path = np.where(back <= depths[mine], rows.take(firsts[mine] - back, mode="wrap"), count)
            keys = np.concatenate([path, blocks[mine].clip(max=count)], 1)[:, None]
            queries = blocks[mine].clip(max=count - 1)[..., None]
            mask = np.where((keys <= queries) & (queries <= last_seer[keys]), np.float32(0), np.float32(-np.inf))
            places = 3 * keys.clip(max=count - 1)[..., None] + [1, 2]
            groups.append(_Blocks(*map(torch.from_numpy, (queries.ravel(), places.ravel(), mask[:, None]))))
        return cls(groups)

    def moved(self, move: Move) -> "PrefixTree":
        return PrefixTree([_Blocks(*map(move, group)) for group in self.groups])

    def __call__(self, qkv: Tensor, layer: int) -> Tensor:
        vectors, heads, result = qkv.flatten(0, 1), qkv.shape[2:], torch.empty_like(qkv[:, 0])
        for rows, places, mask in self.groups:
            q = vectors.index_select(0, 3 * rows).view(len(mask), -1, *heads).transpose(1, 2)
            k, v = vectors.index_select(0, places).view(len(mask), -1, 2, *heads).permute(2, 0, 3, 1, 4)
            result.index_copy_(0, rows, F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(0, 1))
        return result.flatten(1)
