"""One token at a time, with a key-value cache, for decoders."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdlm.model.transformer import Transformer
from hvdlm.scoring.packed import window_start


@dataclass(frozen=True, eq=False)
class State:
    """What the model has read. It never changes, so a beam may fork it freely."""

    #: The tokens in the current window, and how many came before it.
    tokens: tuple[int, ...] = ()
    start: int = 0
    #: [layers, 2, heads, len(tokens), head_dim]
    cache: Tensor | None = None


@torch.no_grad()
def step(model: Transformer, states: Sequence[State], tokens: Sequence[int]) -> tuple[Tensor, list[State]]:
    config, device = model.config, model.output_weight.device
    states = [_slide(model, state) for state in states]
    lengths = [len(state.tokens) for state in states]
    shape = len(states), config.layers, 2, config.heads, max(lengths) + 1, config.dim // config.heads
    cache = torch.empty(shape, device=device)
    for row, state, length in zip(cache, states, lengths, strict=True):
        if state.cache is not None:
            row[..., :length, :] = state.cache
        if length < max(lengths):
            row[..., length:, :] = 0  # masked, but NaNs in fresh memory would get through
    rows, positions = torch.arange(len(states), device=device), torch.tensor(lengths, device=device)
    visible = torch.arange(shape[4], device=device) <= positions[:, None, None, None]

    def attend(qkv: Tensor, layer: int) -> Tensor:
        cache[rows, layer, :, :, positions] = qkv[:, 1:]
        keys, values = cache[:, layer].unbind(1)
        return F.scaled_dot_product_attention(qkv[:, 0, :, None], keys, values, visible).flatten(1)

    hidden = model(torch.tensor(tokens, device=device), positions, attend)
    log_probs = F.linear(hidden, model.output_weight, model.output_bias).log_softmax(-1)
    return log_probs, [
        State((*state.tokens, token), state.start, row[..., : length + 1, :])
        for state, token, row, length in zip(states, tokens, cache, lengths, strict=True)
    ]


def _slide(model: Transformer, state: State) -> State:
    """At `max_len`, drop the older half and read the rest again, as scoring a whole sentence does."""
    start = window_start(state.start + len(state.tokens), model.config.max_len)
    return state if start == state.start else read(model, state.tokens[start - state.start :], start)


@torch.no_grad()
def read(model: Transformer, tokens: Sequence[int], start: int = 0) -> State:
    """The state after one window of tokens, in one pass."""
    layers, device = [], model.output_weight.device

    def attend(qkv: Tensor, layer: int) -> Tensor:
        by_head = qkv.permute(1, 2, 0, 3)
        layers.append(by_head[1:])
        q, k, v = by_head[:, None]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)[0].transpose(0, 1).flatten(1)

    if not tokens:
        return State(start=start)
    model(torch.tensor(tokens, device=device), torch.arange(len(tokens), device=device), attend)
    return State(tuple(tokens), start, torch.stack(layers))
