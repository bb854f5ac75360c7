"""The model's small parts: linear layers, norms and position encodings."""

import torch
from torch import Tensor, nn

from hvdlm.config import ModelConfig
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
    angles = _angles(positions, dim, _SINUSOID_BASE)
    return torch.cat([angles.sin(), angles.cos()], -1)


def rotations(positions: Tensor, head_dim: int, base: float) -> Tensor:
    """The cosine and sine for each pair of a head's channels: [tokens, 1, head_dim / 2, 2]."""
    angles = _angles(positions, head_dim, base).unsqueeze(1)
    return torch.stack([angles.cos(), angles.sin()], -1)


def _angles(positions: Tensor, dim: int, base: float) -> Tensor:
    frequencies = base ** (torch.arange(0, dim, 2, device=positions.device) / -dim)
    return positions[:, None] * frequencies
