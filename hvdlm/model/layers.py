"""The model's small parts: linear layers, norms and position encodings."""

import math

import torch
from torch import Tensor, nn

from hvdlm.config import ModelConfig, RopeScaling
from hvdlm.model.kernels.linear import linear
from hvdlm.model.kernels.norm import rms_norm

_SINUSOID_BASE = 10_000.0


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class RmsNorm(nn.Module):
    def __init__(self, dim: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.epsilon)


def make_norm(config: ModelConfig) -> nn.Module:
    kind = RmsNorm if config.norm == "rms" else nn.LayerNorm
    return kind(config.dim, config.norm_eps)


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    """[tokens, dim], to add to the embedding."""
    angles = positions[:, None] * _frequencies(dim, _SINUSOID_BASE, positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)


def rotations(positions: Tensor, head_dim: int, base: float, scaling: RopeScaling | None = None) -> Tensor:
    """The cosine and sine for each pair of a head's channels: [tokens, 1, head_dim / 2, 2]."""
    frequencies = _frequencies(head_dim, base, positions.device)
    if scaling:
        frequencies = _stretched(frequencies, scaling)
    angles = positions[:, None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1)


def _frequencies(dim: int, base: float, device: torch.device) -> Tensor:
    return base ** (torch.arange(0, dim, 2, device=device) / -dim)


def _stretched(frequencies: Tensor, scaling: RopeScaling) -> Tensor:
    """Fast waves stay, slow ones are slowed by the whole factor, and those between by a part of it."""
    turns = frequencies * (scaling.original_max_len / math.tau)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)
