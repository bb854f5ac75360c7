"""Sending a change of weights in a few bits each. What rounding loses is kept, and sent with the next change."""

import torch
from torch import Tensor

_BLOCK = 256  # weights that share a scale
#: The spacing of evenly spaced levels that rounds a unit Gaussian with the least error (Max, 1960).
_SPACING = {1: 1.596, 2: 0.9957, 4: 0.3352, 8: 0.0308}


class Quantizer:
    def __init__(self, bits: int, like: Tensor) -> None:
        self.bits = bits
        self.size = len(like)
        self._residual = like.new_zeros(-(-self.size // _BLOCK), _BLOCK)
        spacing_bytes = len(self._residual) * torch.bfloat16.itemsize
        level_bytes = self._residual.numel() * bits // 8
        self._sizes_in_message = [spacing_bytes, level_bytes]
        self._middle = (2**bits - 1) / 2

    def encode(self, change: Tensor) -> Tensor:
        """Bytes: a bf16 scale for each block, then the packed levels."""
        self._residual.view(-1)[: self.size] += change
        spacing = (self._residual.norm(dim=1, keepdim=True) * (_SPACING[self.bits] / _BLOCK**0.5)).bfloat16()
        scale = spacing.float()
        levels = (self._residual / scale.clamp(min=1e-30)).add_(self._middle).round_().clamp_(0, 2**self.bits - 1)
        planes = levels.to(torch.uint8).view(8 // self.bits, -1)
        self._residual.addcmul_(levels.sub_(self._middle), scale, value=-1)
        packed = planes[0]
        for index in range(1, len(planes)):
            packed |= planes[index] << index * self.bits
        return torch.cat([spacing.view(torch.uint8).flatten(), packed])

    def total(self, messages: Tensor) -> Tensor:
        """The sum of [ranks, bytes], taken in the order of ranks, so that all get the same bits."""
        result = torch.zeros_like(self._residual)
        for message in messages:
            spacing, packed = message.split(self._sizes_in_message)
            planes = [packed >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)]
            levels = torch.cat(planes).view_as(result).float().sub_(self._middle)
            result.addcmul_(levels, spacing.view(torch.bfloat16).float()[:, None])
        return result.view(-1)[: self.size]
