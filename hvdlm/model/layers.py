"""The model's small parts: linear layers, the head, norms and position encodings."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdlm.common.roles import Role
from hvdlm.config.schema import ModelConfig, RopeScaling
from hvdlm.model.kernels import loss
from hvdlm.model.kernels.elementwise import rms_norm
from hvdlm.model.kernels.linear import cast_linear, linear, product_dtype

_SINUSOID_BASE = 10_000.0


def random_matrix(rows: int, columns: int, std: float) -> nn.Parameter:
    matrix = torch.empty(rows, columns)
    return nn.Parameter(matrix if matrix.is_meta else matrix.normal_().mul_(std))


class Linear(nn.Linear):
    def __init__(
        self, inputs: int, outputs: int, bias: bool, parts: int = 1, zero: bool = False, role: Role = Role.MATRIX
    ) -> None:
        """It may stack several matrices of one shape, which are its `parts`. With `zero`, it starts at zero."""
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.role = role
        self.parts = parts
        self.weight = (
            nn.Parameter(torch.zeros(outputs, inputs)) if zero else random_matrix(outputs, inputs, 0.5 * inputs**-0.5)
        )
        if bias:
            self.bias = nn.Parameter(torch.zeros(outputs))
        #: The weight in 16 bits, while `CastWeights` keeps it.
        self.cast: Tensor | None = None
        #: It adds to the result, in place of a change to the weight. See lora.py.
        self.adapter: nn.Module | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.adapter:
            input = input.to(product_dtype(input))  # once, for both products
            return self.adapter(input, linear(input, self.weight, self.bias))
        if self.cast is not None and self.training:
            return cast_linear(input, self.weight, self.cast, self.bias)
        return linear(input, self.weight, self.bias)

    def added_to(self, stream: Tensor, input: Tensor) -> Tensor:
        """`stream + self(input)`, as one product where the types allow it."""
        if self.cast is not None and self.training and stream.dtype == self.cast.dtype:
            return cast_linear(input, self.weight, self.cast, self.bias, stream)
        return stream + self(input)


class CastWeights:
    """Copies of the linear layers' weights in 16 bits, which serve all passes of a step. Evaluation ignores them."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [module for module in model.modules() if type(module) is Linear and not module.adapter]
        self.size = sum(layer.weight.numel() for layer in self._layers)

    def keep(self, dtype: torch.dtype) -> None:
        for layer in self._layers:
            layer.cast = None if dtype == torch.float32 else layer.weight.detach().to(dtype)

    def drop(self) -> None:
        self.keep(torch.float32)

    @torch.no_grad()
    def refresh(self) -> None:
        if casts := [layer.cast for layer in self._layers if layer.cast is not None]:
            torch._foreach_copy_(casts, [layer.weight for layer in self._layers])


class Head(nn.Module):
    """The output layer. Losses and scores take it in chunks, so that the whole logits never exist."""

    role = Role.HEAD

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.weight = None if config.tie_embeddings else random_matrix(vocab_size, config.dim, 0.5 * config.dim**-0.5)
        self.bias = nn.Parameter(torch.zeros(vocab_size)) if config.bias else None

    def tie_to(self, embedding: nn.Embedding) -> None:
        embedding.role = Role.INPUT  # type: ignore[assignment]
        self._tied = (embedding,)  # in a tuple, or torch would give its weight a second name

    @property
    def matrix(self) -> Tensor:
        return self._tied[0].weight if self.weight is None else self.weight

    def forward(self, hidden: Tensor) -> Tensor:
        """From [tokens, dim] to the logits, [tokens, vocabulary]."""
        return linear(hidden, self.matrix, self.bias)

    def distributions(self, hidden: Tensor, as_logs: bool = True) -> Tensor:
        return loss.distributions(hidden, self.matrix, self.bias, as_logs)

    def log_probabilities(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        return loss.log_probabilities(hidden, self.matrix, self.bias, rows, targets)


class RmsNorm(nn.Module):
    def __init__(self, dim: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.float(), self.epsilon)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        """Unlike torch's, it takes weights in 16 bits."""
        return F.layer_norm(input, self.normalized_shape, self.weight.float(), self.bias.float(), self.eps)


def make_norm(config: ModelConfig) -> nn.Module:
    kind = RmsNorm if config.norm == "rms" else LayerNorm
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
