"""FlexAttention (Dong et al. 2024) on the packed rows, under a mask of sequences. It is one kernel for any lengths.

It needs a compiler. Its tensors have the same shapes for all passes of one size, so it can be part of a compiled block
and of a CUDA graph. A start checks it as a part of those whole blocks, so that it is compiled only once.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from hvdlm.common.lengths import Lengths, positions_of
from hvdlm.config.schema import ModelConfig
from hvdlm.model.kernels.attention import Attention, Plain
from hvdlm.model.kernels.trials import falling_back, require_close

log = logging.getLogger(__name__)

#: The rows on each side of a block of the mask. The kernel skips a block in which no query sees a key.
BLOCK = 128
#: For short sentences, where a query then meets half as many keys that it does not see.
SMALL_BLOCK = 64
#: A short pass would otherwise take the kernel for decoding.
_OPTIONS: Any = {"BACKEND": "TRITON"}
#: The rows of the kernels' tiles, and of the blocks that they take the mask's lists to mean.
_SIZES = ["fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2"]
_SIZES += ["SPARSE_Q_BLOCK_SIZE", "SPARSE_KV_BLOCK_SIZE"]
_SMALL_OPTIONS: Any = {**_OPTIONS, **dict.fromkeys(_SIZES, SMALL_BLOCK), "num_warps": 4}
#: Small blocks serve if the average token's sequence is no longer than this.
_SHORT = 128
#: Wider heads, like float32, need the narrow tiles that torch gives them to fit the shared memory.
_WIDEST_HEAD_IN_SMALL_BLOCKS = 128

_NARROWEST_HEAD = 16
#: Triton does not support older cards.
_OLDEST_CARD = (8, 0)
#: Sequences of this length begin inside a block of the mask, and span others that need no mask.
CHECKED_LENGTH = 400


@dataclass(frozen=True)
class Flex:
    #: It always states `BLOCK`, and the kernels learn of a smaller `block` from their options. Inductor compares the
    #: stated size with its own tiles of 128 rows before it reads ours, and would give up.
    mask: BlockMask
    block: int

    @classmethod
    def of(cls, positions: Tensor, block: int = BLOCK) -> "Flex":
        """It is planned on the device, once for all layers, and the host does not wait for it."""
        tokens = len(positions)
        starts = (torch.arange(tokens, device=positions.device) - positions).int()  # of each row's sequence

        def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (starts[query] <= key) & (key <= query)

        # [blocks, blocks]: where some query sees some key, and where each sees each, so that no mask is needed.
        firsts = torch.arange(0, tokens, block, device=positions.device)
        lasts = firsts + (block - 1)
        some = (starts[firsts, None] <= lasts).tril()
        full = (starts[lasts.clamp(max=tokens - 1), None] <= firsts).tril(-1) & (lasts < tokens)[:, None]
        mask = BlockMask.from_kv_blocks(
            *_listed(some & ~full), *_listed(full), BLOCK_SIZE=block, mask_mod=is_visible, seq_lengths=(tokens, tokens)
        )
        mask.BLOCK_SIZE = (BLOCK, BLOCK)
        return cls(mask, block)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        """It is always compiled, since it would otherwise build the whole matrix of scores."""
        return self._attend(q, k, v) if torch.compiler.is_compiling() else _compiled()(self, q, k, v)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        grouped = q.shape[1] != k.shape[1]
        q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
        options = _SMALL_OPTIONS if self.block == SMALL_BLOCK else _OPTIONS
        attended = flex_attention(q, k, v, block_mask=self.mask, enable_gqa=grouped, kernel_options=options)
        assert isinstance(attended, Tensor)
        return attended.squeeze(0).transpose(0, 1).flatten(1)  # an index would copy the gradient


def _listed(visited: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a matrix of blocks, how many the kernel visits, and the columns with those first."""
    ones = visited.int()[None, None]
    return ones.sum(-1, dtype=torch.int32), ones.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(Flex._attend, dynamic=False, fullgraph=True)


def mask_block(shapes: list[ModelConfig], dtype: torch.dtype, length: float) -> int:
    """The rows of a block of the mask, where the average token's sequence has this `length`."""
    tiles_fit = dtype != torch.float32 and max(shape.head_width for shape in shapes) <= _WIDEST_HEAD_IN_SMALL_BLOCKS
    return SMALL_BLOCK if length <= _SHORT and tiles_fit else BLOCK


def flex_serves(shapes: list[ModelConfig], device: torch.device, dtype: torch.dtype, block: int, tokens: int) -> bool:
    """Whether whole blocks are worth a trial. `shapes` are those of the model, and then of its teachers."""
    if min(shape.head_width for shape in shapes) < _NARROWEST_HEAD:
        log.info("Attention: grouped, since FlexAttention needs heads of at least %d channels", _NARROWEST_HEAD)
        return False
    if torch.cuda.get_device_capability(device) < _OLDEST_CARD:
        log.info("Attention: grouped, since FlexAttention needs an Ampere card or a later one")
        return False
    with falling_back("FlexAttention"):
        for shape in _beyond_the_trial(shapes):
            lengths = cut_to(np.resize([9, 1, 70, CHECKED_LENGTH, 5, 40, 150], tokens), tokens)
            flex = Flex.of(torch.from_numpy(positions_of(lengths)).to(device), block)
            check(flex, lengths, shape, device, dtype)
        return True
    return False


def _beyond_the_trial(shapes: list[ModelConfig]) -> list[ModelConfig]:
    """Those whose attention is compiled and checked alone, since the trial of whole blocks would not show its faults.

    That trial compares the model's gradients, which it cannot do amid random numbers. Teachers move them too little.
    """
    model = shapes[0]
    by_heads = {_heads(shape): shape for shape in shapes}
    if not (model.dropout or model.block):
        del by_heads[_heads(model)]
    return list(by_heads.values())


def _heads(shape: ModelConfig) -> tuple[int, int, int]:
    return shape.heads, shape.key_heads, shape.head_width


def check(attention: Attention, lengths: Lengths, shape: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Try it against the plain one, since kernels' limits differ between cards and between releases of torch."""
    inputs = _random_inputs(int(lengths.sum()), shape, device, dtype)
    expected = _forward_and_backward(Plain(lengths.tolist()), inputs)
    for ours, plain in zip(_forward_and_backward(attention, inputs), expected, strict=True):
        require_close(ours, plain, 0.03, "its results differ from plain attention's")


def cut_to(lengths: Lengths, tokens: int) -> Lengths:
    """The first so many tokens of these sequences."""
    kept = np.diff(lengths.cumsum().clip(max=tokens), prepend=0)
    return kept[kept > 0]


def _random_inputs(tokens: int, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    heads = [config.heads, config.key_heads, config.key_heads]
    drawn = [torch.randn(tokens, count, config.head_width, generator=random) for count in heads]
    return [tensor.to(device, dtype).requires_grad_() for tensor in drawn]


def _forward_and_backward(attention: Attention, inputs: list[Tensor]) -> list[Tensor]:
    q, k, v = inputs
    attended = attention(q, k, v, 0)
    return [attended.detach(), *torch.autograd.grad(attended, inputs, attended.detach())]
