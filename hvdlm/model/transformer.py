"""One decoder-only transformer. Its defaults are Llama's shape, and its switches give the 2019 LibriSpeech models."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hvdlm.config import ModelConfig
from hvdlm.model.kernels.attention import Attention
from hvdlm.model.kernels.rotary import norm_and_rotate, rotate
from hvdlm.model.kernels.swiglu import swiglu
from hvdlm.model.layers import Linear, RmsNorm, make_norm, rotations, sinusoids


class Block(nn.Module):
    """In two halves around the attention, whose shapes vary: the halves compile once, for all blocks."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_counts = [config.heads, config.key_heads, config.key_heads]  # of q, k and v
        self.head_dim = config.head_width
        self.dropout = config.dropout
        self.gated = config.activation == "swiglu"

        self.attention_norm = make_norm(config)
        self.qkv = Linear(config.dim, sum(self.head_counts) * self.head_dim, config.attention_bias != "none")
        self.q_norm = RmsNorm(self.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = RmsNorm(self.head_dim, config.norm_eps) if config.qk_norm else None
        self.out = Linear(config.heads * self.head_dim, config.dim, config.attention_bias == "all")
        self.ffn_norm = make_norm(config)
        ffn_bias = config.bias or config.ffn_bias
        self.up = Linear(config.dim, 2 * config.ffn_dim if self.gated else config.ffn_dim, ffn_bias)
        self.down = Linear(config.ffn_dim, config.dim, ffn_bias)

    def before_attention(self, x: Tensor, rotation: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """From [tokens, dim] to q, k and v, each [tokens, its heads, head_dim]."""
        heads = self.qkv(self.attention_norm(x)).unflatten(1, (-1, self.head_dim))
        q, k, v = heads.split(self.head_counts, dim=1)
        return _placed(q, self.q_norm, rotation), _placed(k, self.k_norm, rotation), v

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + F.dropout(self.out(attended), self.dropout, self.training)
        hidden = self.up(self.ffn_norm(x))
        hidden = swiglu(hidden) if self.gated else F.relu(hidden, inplace=True)
        return x + F.dropout(self.down(hidden), self.dropout, self.training)


def _placed(heads: Tensor, norm: RmsNorm | None, rotation: Tensor | None) -> Tensor:
    """Queries or keys after QK-norm and rotary positions, of which the model may have either."""
    if rotation is None:
        return norm(heads) if norm else heads
    return norm_and_rotate(heads, norm.weight, norm.epsilon, rotation) if norm else rotate(heads, rotation)


class BlockRunner(NamedTuple):
    """Runs blocks eagerly, compiled or recomputed. The model is never wrapped, so its methods and weight names stay."""

    before: Callable[[Block, Tensor, Tensor | None], tuple[Tensor, Tensor, Tensor]] = Block.before_attention
    after: Callable[[Block, Tensor, Tensor], Tensor] = Block.after_attention
    recompute: bool = False

    def run(self, block: Block, layer: int, x: Tensor, rotation: Tensor | None, attention: Attention) -> Tensor:
        def forward(x: Tensor) -> Tensor:
            q, k, v = self.before(block, x, rotation)
            return self.after(block, x, attention(q, k, v, layer))

        return checkpoint(forward, x, use_reentrant=False) if self.recompute else forward(x)


EAGER = BlockRunner()


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = vocab_size
        width = config.embed_dim or config.dim
        self.embedding = nn.Embedding(vocab_size, width, _weight=torch.empty(vocab_size, width))
        self.projection = Linear(width, config.dim, bias=False) if width != config.dim else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = make_norm(config)
        self.output = None if config.tie_embeddings else nn.Parameter(torch.empty(vocab_size, config.dim))
        self.output_bias = nn.Parameter(torch.zeros(vocab_size)) if config.bias else None

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention, runner: BlockRunner = EAGER) -> Tensor:
        """Packed [tokens] to the [tokens, dim] that the output layer reads."""
        x = self.embedding(tokens)
        if self.config.position == "rotary":
            rotation = rotations(positions, self.config.head_width, self.config.rope_theta, self.config.rope_scaling)
        else:
            rotation = None
            x = x + sinusoids(positions, x.shape[1])
        if self.projection:
            x = self.projection(x).float()
        x = F.dropout(x, self.config.dropout, self.training)
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            x = runner.run(block, layer, x, rotation, attention)
        return self.norm(x)

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        random = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if name.endswith("bias"):
                weight.zero_()
            elif weight.dim() == 2:
                weight.copy_(torch.randn(weight.shape, generator=random) * self._initial_std(name, weight))

    def _initial_std(self, name: str, matrix: Tensor) -> float:
        if name == "embedding.weight" and not self.config.tie_embeddings:
            return 1.0 if self.config.position == "sinusoidal" else 0.1
        std = 0.5 * matrix.shape[1] ** -0.5
        if name.endswith(("out.weight", "down.weight")):  # so that depth does not swell the residual stream
            return std / (2 * self.config.layers) ** 0.5
        return std

    @property
    def input_weight(self) -> Tensor:
        return self.embedding.weight

    @property
    def output_weight(self) -> Tensor:
        return self.embedding.weight if self.output is None else self.output

    @property
    def device(self) -> torch.device:
        return self.output_weight.device

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    @property
    def flops_per_token(self) -> int:
        """Of training, by the usual rule: six for each parameter but those that are only looked up."""
        looked_up = 0 if self.output is None else self.embedding.weight.numel()
        return 6 * (self.parameter_count - looked_up)


def outline(config: ModelConfig, vocab_size: int) -> Transformer:
    """A model with shapes but no memory, to count or to fill."""
    with torch.device("meta"):
        return Transformer(config, vocab_size)
