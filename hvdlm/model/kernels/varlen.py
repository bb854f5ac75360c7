"""FlashAttention's kernel for packed sequences: one call and no padding."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hvdlm.model.kernels.attention import Lengths, Move

_CAUSAL = (-1, 0)  # a window of all keys to the left, and none to the right


@dataclass(frozen=True)
class Varlen:
    bounds: Tensor
    longest: int

    @staticmethod
    def serves(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
        """By FlashAttention's documented limits."""
        if device.type != "cuda" or dtype == torch.float32:
            return False
        return torch.cuda.get_device_capability(device) >= (8, 0) and head_dim % 8 == 0 and head_dim <= 256

    @classmethod
    def plan(cls, lengths: Lengths) -> "Varlen":
        bounds = np.append(0, lengths).cumsum(dtype=np.int32)
        return cls(torch.from_numpy(bounds), int(lengths.max()))

    def moved(self, move: Move) -> "Varlen":
        return replace(self, bounds=move(self.bounds))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        shared = q.shape[1] // k.shape[1]
        if shared > 1:  # not every torch that we support takes grouped heads here
            k = k.repeat_interleave(shared, dim=1)
            v = v.repeat_interleave(shared, dim=1)
        result = varlen_attn(q, k, v, self.bounds, self.bounds, self.longest, self.longest, window_size=_CAUSAL)
        assert isinstance(result, Tensor)
        return result.flatten(1)
