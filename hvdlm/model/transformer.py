"""One decoder-only transformer. Its defaults are Llama's shape, and its switches give the 2019 LibriSpeech models."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hvdlm.common.errors import UserError
from hvdlm.common.roles import Role
from hvdlm.config.schema import ModelConfig
from hvdlm.model.kernels.attention import Attention
from hvdlm.model.kernels.elementwise import in_one_pass, rotate, swiglu
from hvdlm.model.kernels.flex import Flex
from hvdlm.model.kernels.linear import product_dtype
from hvdlm.model.layers import Head, Linear, RmsNorm, make_norm, random_matrix, rotations, sinusoids
from hvdlm.model.ngrams import REACH, NgramTable, earlier_tokens

_Module = TypeVar("_Module", bound=nn.Module)


def eagerly(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(*arguments)


class BlockContext(NamedTuple):
    """What a block needs to know besides the stream of tokens."""

    #: The block's number, from 0.
    layer: int
    #: [tokens]. Each sentence starts again at 0.
    positions: Tensor
    rotation: Tensor | None
    attention: Attention
    #: Calls a method of the block, as it is or compiled.
    run: Callable[..., Any]


class Block(nn.Module):
    """One layer. Its methods are compiled once, for all blocks."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_counts = [config.heads, config.key_heads, config.key_heads]  # of q, k and v
        self.head_dim = config.head_width
        self.dropout = config.dropout
        self.gated = config.activation == "swiglu"
        # Muon treats each part as a matrix of its own. Heads learn better so, and quarters as well and more cheaply.
        heads, quarters = sum(self.head_counts), math.gcd(config.dim, 4)

        # The last matrix of each branch starts at zero, so a new block changes nothing.
        self.attention_norm = make_norm(config)
        self.qkv = Linear(config.dim, heads * self.head_dim, config.attention_bias != "none", parts=heads)
        self.q_norm = RmsNorm(self.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = RmsNorm(self.head_dim, config.norm_eps) if config.qk_norm else None
        self.out = Linear(config.heads * self.head_dim, config.dim, config.attention_bias == "all", quarters, zero=True)
        self.ffn_norm = make_norm(config)
        ffn_bias = config.bias or config.ffn_bias
        self.up = Linear(config.dim, 2 * config.ffn_dim if self.gated else config.ffn_dim, ffn_bias)
        self.down = Linear(config.ffn_dim, config.dim, ffn_bias, quarters, zero=True)

    def forward(self, x: Tensor, context: BlockContext) -> Tensor:
        """From [tokens, dim] to [tokens, dim]."""
        if isinstance(context.attention, Flex):
            return context.run(self.in_one_piece, x, context.rotation, context.attention)
        # The shapes in the other attentions vary, so they stay outside the compiled code.
        q, k, v = context.run(self.before_attention, x, context.rotation)
        attended = context.attention(q, k, v, context.layer)
        return context.run(self.after_attention, x, attended)

    def in_one_piece(self, x: Tensor, rotation: Tensor | None, attention: Flex) -> Tensor:
        q, k, v = self.before_attention(x, rotation)
        return self.after_attention(x, attention(q, k, v, layer=0))  # it is the same for all layers

    def before_attention(self, x: Tensor, rotation: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """From [tokens, dim] to q, k and v, each [tokens, its heads, head_dim]."""
        heads = self.qkv(self.attention_norm(x)).unflatten(1, (-1, self.head_dim))
        if torch.compiler.is_compiling() and x.is_cuda and rotation is not None and self.q_norm and self.k_norm:
            q_weight, k_weight = self.q_norm.weight.float(), self.k_norm.weight.float()
            return in_one_pass(heads, self.head_counts, q_weight, k_weight, self.q_norm.epsilon, rotation)
        q, k, v = heads.split(self.head_counts, dim=1)
        return _normed_and_rotated(q, self.q_norm, rotation), _normed_and_rotated(k, self.k_norm, rotation), v

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + F.dropout(self.out(attended), self.dropout, self.training)
        hidden = self.up(self.ffn_norm(x))
        hidden = swiglu(hidden) if self.gated else F.relu(hidden, inplace=True)
        if x.dtype == torch.bfloat16 and not self.dropout:  # the compiler then keeps this x, and not its two terms
            return self.down.added_to(x, hidden)
        return x + F.dropout(self.down(hidden), self.dropout, self.training)


def _normed_and_rotated(heads: Tensor, norm: RmsNorm | None, rotation: Tensor | None) -> Tensor:
    """Queries or keys after QK-norm and rotary positions, of which the model may have either."""
    normed = norm(heads) if norm else heads
    return normed if rotation is None else rotate(normed, rotation)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, block: Callable[[ModelConfig], Block] = Block) -> None:
        """The parts draw their initial values in this order, so another order would change what a seed gives."""
        super().__init__()
        self.config = config
        self.vocab_size = vocab_size
        width = config.embed_dim or config.dim
        self.head = Head(config, vocab_size)
        table = random_matrix(vocab_size, width, _embedding_std(config))
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)
        self.ngrams = NgramTable(vocab_size, width) if config.family == "plus" else None
        self.projection = Linear(width, config.dim, bias=False, role=Role.INPUT) if width != config.dim else None
        self.blocks = nn.ModuleList(block(config) for _ in range(config.layers))
        self.norm = make_norm(config)
        if config.tie_embeddings:
            self.head.tie_to(self.embedding)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention,
        run: Callable[..., Any] = eagerly,
        recompute: bool = False,
        earlier: Tensor | None = None,
    ) -> Tensor:
        """From packed [tokens] to the [tokens, dim] that the head reads.

        `earlier` holds the tokens before each one. It is needed only if the sequences do not lie end to end.
        """
        x = self.embedding(tokens).float()
        if self.ngrams:
            x = x + self.ngrams(tokens, earlier_tokens(tokens, positions) if earlier is None else earlier)
        if self.config.position == "rotary":
            rotation = rotations(positions, self.config.head_width, self.config.rope_theta, self.config.rope_scaling)
        else:
            rotation = None
            x = x + sinusoids(positions, x.shape[1])
        if self.projection:
            x = self.projection(x).float()
        x = F.dropout(x, self.config.dropout, self.training)
        x = x.to(self._stream_dtype(x, attention))
        if self.config.block and torch.is_grad_enabled():
            x.requires_grad_()  # so that FSDP's backward pass visits even a block that returns its input
        for layer, block in enumerate(self.blocks):
            context = BlockContext(layer, positions, rotation, attention, run)
            x = checkpoint(block, x, context, use_reentrant=False) if recompute else block(x, context)
        return self.norm(x.float())

    def _stream_dtype(self, x: Tensor, attention: Attention) -> torch.dtype:
        """Whole compiled blocks in bf16 keep the residual stream in bf16 too. In fp16 it could overflow."""
        in_whole_blocks = isinstance(attention, Flex) and x.is_cuda and not self.config.block
        return torch.bfloat16 if in_whole_blocks and product_dtype(x) == torch.bfloat16 else torch.float32

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def block_class(self) -> type[Block]:
        first = self.blocks[0]
        assert isinstance(first, Block)
        return type(first)

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    @property
    def trained_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters() if weight.requires_grad)

    def changed_weights(self, tokens: int) -> int:
        """The most that a step of so many `tokens` changes. Of a table, those are only the rows in use."""
        changed = self.trained_count
        if self.ngrams and self.ngrams.weight.requires_grad:
            rows, width = self.ngrams.weight.shape
            changed -= max(0, rows - REACH * tokens) * width
        return changed

    def flops_per_token(self, softmax_ids: int) -> int:
        """Of training, by the usual rule: six for each parameter that is not only looked up, or four if frozen."""
        looked_up = 0 if self.config.tie_embeddings else self.embedding.weight.numel()
        looked_up += self.ngrams.weight.numel() if self.ngrams else 0
        not_sampled = (self.vocab_size - softmax_ids) * self.config.dim
        return (6 if self.head.matrix.requires_grad else 4) * (self.parameter_count - looked_up - not_sampled)


def _embedding_std(config: ModelConfig) -> float:
    if config.tie_embeddings:
        return 0.5 * config.dim**-0.5
    return 1.0 if config.position == "sinusoidal" else 0.1


def require_block(config: ModelConfig, block: type[Block] = Block) -> None:
    if config.block and (block is Block or block.__name__ != config.block):
        raise UserError(
            f"this model has a block of your own, {config.block}, and hvdlm never imports code that a checkpoint "
            f"names; use it from Python, by passing block={config.block} to hvdlm.load or hvdlm.fit"
        )


@contextmanager
def _drawing_from(random: torch.Generator) -> Iterator[None]:
    """Weights are drawn on the CPU, so that a seed gives the same ones for any device."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.set_rng_state(random.get_state())
        yield
        random.set_state(torch.get_rng_state())


def new_model(config: ModelConfig, vocab_size: int, seed: int, block: type[Block] = Block) -> Transformer:
    require_block(config, block)
    with _drawing_from(torch.Generator().manual_seed(seed)):
        return Transformer(config, vocab_size, block)


def initial_weights(
    config: ModelConfig, vocab_size: int, seed: int, block: type[Block] = Block
) -> Iterator[tuple[str, Tensor]]:
    """Those of `new_model`, made a block at a time."""
    random = torch.Generator().manual_seed(seed)
    with _drawing_from(random):
        part: nn.Module = Transformer(config.model_copy(update={"layers": 0}), vocab_size)
    yield from part.state_dict().items()
    for layer in range(config.layers):
        with _drawing_from(random):
            part = block(config)
        yield from part.state_dict(prefix=f"blocks.{layer}.").items()


def blank_model(config: ModelConfig, vocab_size: int, seed: int, block: type[Block]) -> Transformer:
    """A model to place and fill. A block of the user's own may compute what no checkpoint holds, so it is built."""
    if config.block or block is not Block:
        return new_model(config, vocab_size, seed, block)
    return outline(config, vocab_size)


def hollow_model(config: ModelConfig, vocab_size: int, seed: int, block: type[Block]) -> Transformer:
    """A model to shard and fill. A user's blocks are built one at a time, and keep all but their weights' values."""
    if not config.block:
        return outline(config, vocab_size)
    require_block(config, block)
    with _drawing_from(torch.Generator().manual_seed(seed)):
        return _hollowed(Transformer(config, vocab_size, lambda shape: _hollowed(block(shape))))


def _hollowed(module: _Module) -> _Module:
    """Each weight stays the same object, since several layers may share it."""
    for weight in module.parameters():
        on_meta = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        torch.utils.swap_tensors(weight, nn.Parameter(on_meta, weight.requires_grad))
    return module


def place(model: Transformer, device: torch.device) -> Transformer:
    return model.to_empty(device=device) if model.device.type == "meta" else model.to(device)


def outline(config: ModelConfig, vocab_size: int) -> Transformer:
    """A model with shapes but no memory, to count or to fill."""
    with torch.device("meta"):
        return Transformer(config, vocab_size)
