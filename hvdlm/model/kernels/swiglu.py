"""The gated activation, from [tokens, 2 * ffn_dim] to [tokens, ffn_dim]. The gate's channels come first."""

import torch.nn.functional as F
from torch import Tensor

from hvdlm.model.kernels.eager import in_place


def plain_swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def swiglu(x: Tensor) -> Tensor:
    """May overwrite `x`."""
    if not in_place(x):
        return plain_swiglu(x)
    gate, value = x.chunk(2, -1)
    return F.silu(gate, inplace=True).mul_(value)
