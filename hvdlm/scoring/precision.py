"""The floating-point precision in which scores are computed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from hvdlm.errors import UserError
from hvdlm.model.transformer import Transformer
from hvdlm.scoring import PRECISIONS


def prepare(model: Transformer, device: torch.device, precision: str) -> Transformer:
    """Move a model to `device`. For bf16 its blocks' matrices are rounded once, and not in every call."""
    if precision not in PRECISIONS:
        raise UserError(f"there is no precision {precision!r}; choose one of {', '.join(PRECISIONS)}")
    if precision == "bf16":
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16; leave the precision at fp32")
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.bfloat16()
    return model.to(device)


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """Compute in `precision`, overriding any autocast that the calling decoder has enabled."""
    in_tf32 = precision == "tf32" and device.type == "cuda"
    with (
        torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"),
        _tf32() if in_tf32 else nullcontext(),
    ):
        yield


@contextmanager
def _tf32() -> Iterator[None]:
    """Enable TF32. torch has two settings for it and raises an error if they disagree; `allow_tf32` sets both."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if before == "tf32":
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before
