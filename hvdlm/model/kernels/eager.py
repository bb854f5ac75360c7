"""When the CPU's hand-made paths apply."""

import torch
from torch import Tensor


def eager_on_cpu(x: Tensor) -> bool:
    """Where torch has no fused kernel and no compiler makes one, the number of passes over memory decides."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def in_place(x: Tensor) -> bool:
    """Whether results may overwrite their inputs, which no derivative needs, and so stay in the CPU's cache."""
    return eager_on_cpu(x) and not torch.is_grad_enabled()
