"""Linear layers. torch sends float32 products to MKL, which is slower than its oneDNN on AMD CPUs with AVX-512."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

#: oneDNN compiles and keeps a kernel for each shape, so it gets few shapes, and only large ones.
_ROW_MULTIPLE, _FEWEST_ROWS = 16, 512


def _onednn_is_faster() -> bool:
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(cpu.get("avx512_f") and cpu.get("sse4a"))  # only AMD has SSE4a


ONEDNN = _onednn_is_faster()


def padding_rows(rows: int, device: torch.device) -> int:
    """How many to add to a pass, so that its products take the faster way."""
    return -rows % _ROW_MULTIPLE if ONEDNN and device.type == "cpu" and rows >= _FEWEST_ROWS else 0


def _for_onednn(x: Tensor) -> bool:
    if not (ONEDNN and x.is_cpu and x.dtype == torch.float32):
        return False
    eager = not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")
    return eager and len(x) >= _FEWEST_ROWS and len(x) % _ROW_MULTIPLE == 0


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        # oneDNN would copy a transposed left factor, so the weight's gradient stays with MKL.
        return linear(grad, weight.T), grad.T @ x, grad.sum(0) if ctx.needs_input_grad[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _OneDnnLinear.apply(x, weight, bias) if _for_onednn(x) else F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
