"""The number formats that a rank trains in."""

from dataclasses import dataclass

import torch

from hvdlm.cluster.communicator import Communicator
from hvdlm.errors import UserError

_BY_NAME = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    #: These two are the same on all ranks, whose cards may differ.
    scale_loss: bool
    muon_dtype: torch.dtype


@dataclass(frozen=True)
class _Able:
    needs_scale: bool
    muon_in_bf16: bool


def agree_on_precision(setting: str, device: torch.device, comm: Communicator) -> Precision:
    with comm.together():
        dtype = choose_dtype(setting, device)
    ranks = comm.gather_records(_Able(dtype == torch.float16, _has_bf16(device)), "precision")
    # Gradients that are summed must share one scale, and weights that are replicated one arithmetic.
    scale_loss = any(rank.needs_scale for rank in ranks)
    muon_in_bf16 = all(rank.muon_in_bf16 for rank in ranks)
    return Precision(dtype, scale_loss, torch.bfloat16 if muon_in_bf16 else torch.float32)


def choose_dtype(setting: str, device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return _BY_NAME.get(setting, torch.float32)
    if setting == "bf16" and not _has_bf16(device):
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16; set train.precision=auto")
    if setting != "auto":
        return _BY_NAME[setting]
    if _has_bf16(device):
        return torch.bfloat16
    return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32


def _has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
