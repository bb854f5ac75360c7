"""One decoder-only transformer. Its defaults are Llama's shape, and its switches give the 2019 LibriSpeech models."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hvdlm.config import ModelConfig
from hvdlm.model.attention import Attention
from hvdlm.model.layers import EPSILON, RmsNorm, in_place, inverse_rms, rotate, rotations, sinusoids
from hvdlm.model.linear import Linear


def _norm(config: ModelConfig) -> nn.Module:
    return RmsNorm(config.dim) if config.norm == "rms" else nn.LayerNorm(config.dim, EPSILON)


class Block(nn.Module):
    """In two halves around the attention, whose shapes vary: the halves compile once, for all blocks."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads, self.dropout, self.gated = config.heads, config.dropout, config.activation == "swiglu"
        self.attention_norm = _norm(config)
        self.qkv = Linear(config.dim, 3 * config.dim, bias=False)
        self.q_norm = RmsNorm(config.dim // config.heads) if config.qk_norm else None
        self.k_norm = RmsNorm(config.dim // config.heads) if config.qk_norm else None
        self.out = Linear(config.dim, config.dim, bias=False)
        self.ffn_norm = _norm(config)
        self.up = Linear(config.dim, (1 + self.gated) * config.ffn_dim, config.bias)  # the gate's rows come first
        self.down = Linear(config.ffn_dim, config.dim, config.bias)

    def before(self, x: Tensor, rotation: Tensor | None) -> Tensor:
        """[tokens, dim] to [tokens, 3, heads, head_dim]."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (3, self.heads, -1))
        if self.q_norm and self.k_norm and in_place(qkv):
            weights = torch.stack([self.q_norm.weight, self.k_norm.weight])[:, None].repeat(1, self.heads, 1)
            qkv[:, :2].mul_(inverse_rms(qkv[:, :2])).mul_(weights)
        elif self.q_norm and self.k_norm:
            q, k, v = qkv.unbind(1)
            qkv = torch.stack([self.q_norm(q), self.k_norm(k), v], 1)
        return qkv if rotation is None else rotate(qkv, rotation)

    def after(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + F.dropout(self.out(attended), self.dropout, self.training)
        hidden = self.up(self.ffn_norm(x))
        if self.gated:
            gate, value = hidden.chunk(2, -1)
            hidden = F.silu(gate, inplace=True).mul_(value) if in_place(gate) else F.silu(gate) * value
        else:
            hidden = F.relu(hidden, inplace=True)
        return x + F.dropout(self.down(hidden), self.dropout, self.training)


class Kernels(NamedTuple):
    """How the blocks are run. The model itself is never wrapped, so its methods and weight names stay."""

    before: Callable[[Block, Tensor, Tensor | None], Tensor] = Block.before
    after: Callable[[Block, Tensor, Tensor], Tensor] = Block.after
    recompute: bool = False

    def compiled(self) -> "Kernels":
        return self._replace(
            before=torch.compile(self.before, dynamic=False), after=torch.compile(self.after, dynamic=False)
        )


EAGER = Kernels()


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.config, self.vocab_size = config, vocab_size
        width = config.embed_dim or config.dim
        self.embedding = nn.Embedding(vocab_size, width, _weight=torch.empty(vocab_size, width))
        self.projection = Linear(width, config.dim, bias=False) if width != config.dim else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = _norm(config)
        self.output = None if config.tie_embeddings else nn.Parameter(torch.empty(vocab_size, config.dim))
        self.output_bias = nn.Parameter(torch.zeros(vocab_size)) if config.bias else None

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        random = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                weight.zero_()
            elif weight.dim() == 2:
                std = 0.5 * weight.shape[1] ** -0.5
                if name.endswith(("out.weight", "down.weight")):  # so that depth does not swell the residual stream
                    std /= (2 * self.config.layers) ** 0.5
                elif name == "embedding.weight" and not self.config.tie_embeddings:
                    std = 1.0 if self.config.position == "sinusoidal" else 0.1
                weight.copy_(torch.randn(weight.shape, generator=random) * std)

    @property
    def output_weight(self) -> Tensor:
        return self.embedding.weight if self.output is None else self.output

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    @property
    def flops_per_token(self) -> int:
        """Of training, by the usual rule: six for each parameter but those that are only looked up."""
        return 6 * (self.parameter_count - (0 if self.output is None else self.embedding.weight.numel()))

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention, kernels: Kernels = EAGER) -> Tensor:
        """Packed [tokens] to the [tokens, dim] that the output layer reads."""
        x, rotation = self.embedding(tokens), None
        if self.config.position == "rotary":
            rotation = rotations(positions, self.config.dim // self.config.heads)
        else:
            x = x + sinusoids(positions, x.shape[1])
        if self.projection:
            x = self.projection(x).float()
        x = F.dropout(x, self.config.dropout, self.training)

        def run(x: Tensor, block: Block, layer: int) -> Tensor:
            return kernels.after(block, x, attention(kernels.before(block, x, rotation), layer))

        for layer, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            x = checkpoint(run, x, block, layer, use_reentrant=False) if kernels.recompute else run(x, block, layer)
        return self.norm(x)


def outline(config: ModelConfig, vocab_size: int) -> Transformer:
    """A model with shapes but no memory, to count or to fill."""
    with torch.device("meta"):
        return Transformer(config, vocab_size)
