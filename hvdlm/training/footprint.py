"""The memory of a rank, by arithmetic alone. Tests compare it with the bytes that training takes on a fake card."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdlm.config import Config
from hvdlm.model.kernels.loss import chunk_rows
from hvdlm.model.lora import adapted_outline
from hvdlm.model.transformer import Transformer
from hvdlm.roles import Role, role_of
from hvdlm.sync.choice import sync_bytes_per_weight


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    #: The weights, their gradients and the optimizer's state, which is the least that training can take.
    state: int
    #: What a pass or a way of syncing needs beside that, whatever the number of tokens.
    buffers: int
    per_token: int
    #: The logits take so much for each token, up to a chunk of them.
    per_logits_row: int
    chunk: int

    def with_pass(self, tokens: int) -> int:
        return self.state + self.buffers + tokens * self.per_token + min(tokens, self.chunk) * self.per_logits_row


def may_shard_optimizer(config: Config) -> bool:
    sync = config.sync
    return not sync.averages and sync.grad_bits >= 16 and sync.shard_optimizer is not False


def footprint(
    config: Config, vocab_size: int, ranks: int, sharded: bool, dtype: torch.dtype, device: torch.device
) -> Footprint:
    """For eager passes whose products are in `dtype`. Compiled ones need less."""
    model = adapted_outline(config.model, config.lora, vocab_size)
    weights = sum(weight.nbytes for weight in model.parameters())
    per_trained = 4 + 4 * bool(config.optim.average)
    optimizer = sum(_optimizer_bytes(config, model, name) for name, _ in model.named_parameters())
    state = (weights + per_trained * model.trained_count) / (ranks if sharded else 1)
    state += optimizer / (ranks if sharded or may_shard_optimizer(config) else 1)

    buffers = _for_the_head(model.head.matrix, dtype)
    if sharded:
        outside = sum(weight.nbytes for name, weight in model.named_parameters() if not name.startswith("blocks."))
        buffers = outside + max(buffers, _blocks_in_flight(model, dtype))
    else:
        buffers += sync_bytes_per_weight(config.sync, ranks) * model.trained_count
        if dtype != torch.float32 and not config.train.activation_checkpointing:  # a pass keeps copies in 16 bits
            buffers += 2 * sum(weight.numel() for weight in model.blocks.parameters() if weight.requires_grad)
    per_logit = 4 + 2 * dtype.itemsize
    chunk = chunk_rows(vocab_size, device, model.head.matrix.requires_grad)
    return Footprint(math.ceil(state), math.ceil(buffers), _per_token(config, dtype), per_logit * vocab_size, chunk)


def _optimizer_bytes(config: Config, model: Transformer, name: str) -> int:
    role, optim = role_of(model, name), config.optim
    if role in (Role.FROZEN, Role.TABLE):
        return 0
    if optim.name == "sgd":
        tensors = int(bool(optim.momentum))
    else:
        tensors = 1 if optim.name == "muon" and role is Role.MATRIX else 2
    return 4 * tensors * model.get_parameter(name).numel()


def _for_the_head(matrix: Tensor, dtype: torch.dtype) -> float:
    converted = dtype.itemsize if matrix.dtype != dtype else 0
    gradient = 4 + dtype.itemsize if matrix.requires_grad else 0  # the sum so far, and one chunk's
    return (converted + gradient) * matrix.numel()


def _blocks_in_flight(model: Transformer, dtype: torch.dtype) -> float:
    """A few gathered blocks, with the buffers that they and their gradients travel in."""
    block = list(model.blocks[0].parameters())
    gradients = (4 + dtype.itemsize) * sum(weight.numel() for weight in block if weight.requires_grad)
    return 3 * dtype.itemsize * sum(weight.numel() for weight in block) + gradients


def _per_token(config: Config, dtype: torch.dtype) -> int:
    """What the backward pass needs of each layer."""
    model = config.model
    queries, keys = model.heads * model.head_width, model.key_heads * model.head_width
    hidden = (3 if model.activation == "swiglu" else 1) * model.ffn_dim
    in_float32 = 2 * model.dim + (queries + keys if model.qk_norm else 0)  # the inputs of the norms
    layer = 4 * in_float32 + dtype.itemsize * (2 * model.dim + 5 * queries + hidden)
    kept = 4 * model.dim if config.train.activation_checkpointing else layer
    return model.layers * kept + 2 * layer
