"""Refusing a model that cannot fit, before it fills the memory."""

import torch

from hvdlm.config import Config
from hvdlm.data.readahead import memory_limit
from hvdlm.errors import UserError
from hvdlm.model.transformer import outline


def capacity(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else memory_limit()


def require_room(config: Config, vocab_size: int, device: torch.device, ranks: int) -> None:
    """Counts only what is certain: weights, gradients, and the least that the optimizer keeps."""
    parameters = outline(config.model, vocab_size).parameter_count
    state = 4 / ranks if config.optim.name != "sgd" else 0
    needed = parameters * (8 + state)
    if needed > capacity(device):
        raise UserError(
            f"training a model of {parameters:,} parameters needs over {needed / 1e9:,.1f} GB on each rank, and "
            f"{device} has {capacity(device) / 1e9:,.1f}; lower model.dim, model.ffn_dim or model.layers"
        )
