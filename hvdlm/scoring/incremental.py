"""One token at a time, with a key-value cache, for decoders."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdlm.model.kernels.attention import attend
from hvdlm.model.transformer import Transformer
from hvdlm.scoring.packed import window_start


@dataclass(frozen=True, eq=False)
class State:
    """What the model has read. It never changes, so a beam may fork it freely."""

    #: The tokens in the current window, and how many came before it.
    tokens: tuple[int, ...] = ()
    start: int = 0
    #: Keys and values: [layers, 2, kv_heads, len(tokens), head_dim]
    cache: Tensor | None = None


@torch.no_grad()
def step(model: Transformer, states: Sequence[State], tokens: Sequence[int]) -> tuple[Tensor, list[State]]:
    device = model.device
    states = [_slide(model, state) for state in states]
    lengths = [len(state.tokens) for state in states]
    cache = _with_room_for_one_more(model, states)
    rows = torch.arange(len(states), device=device)
    positions = torch.tensor(lengths, device=device)
    visible = torch.arange(max(lengths) + 1, device=device) <= positions[:, None, None, None]

    def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        cache[rows, layer, :, :, positions] = torch.stack([k, v], 1)
        keys, values = cache[:, layer].unbind(1)
        return attend(q[:, None], keys.transpose(1, 2), values.transpose(1, 2), visible)

    hidden = model(torch.tensor(tokens, device=device), positions, attention)
    log_probs = model.head(hidden).log_softmax(-1, dtype=torch.float32)
    return log_probs, [
        State((*state.tokens, token), state.start, row[..., : length + 1, :])
        for state, token, row, length in zip(states, tokens, cache, lengths, strict=True)
    ]


def _with_room_for_one_more(model: Transformer, states: Sequence[State]) -> Tensor:
    """The states' caches as one batch."""
    config, kind = model.config, model.device.type
    longest = max(len(state.tokens) for state in states)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    shape = len(states), config.layers, 2, config.key_heads, longest + 1, config.head_width
    cache = torch.empty(shape, dtype=dtype, device=model.device)
    for row, state in zip(cache, states, strict=True):
        length = len(state.tokens)
        if state.cache is not None:
            row[..., :length, :] = state.cache
        if length < longest:
            row[..., length:, :] = 0  # masked, but NaNs in fresh memory would get through
    return cache


def _slide(model: Transformer, state: State) -> State:
    """At `max_len`, drop the older half and read the rest again, as scoring a whole sentence does."""
    start = window_start(state.start + len(state.tokens), model.config.max_len)
    return state if start == state.start else read(model, state.tokens[start - state.start :], start)


@torch.no_grad()
def read(model: Transformer, tokens: Sequence[int], start: int = 0) -> State:
    """The state after one window of tokens, in one pass."""
    layers = []

    def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        layers.append(torch.stack([k, v]).transpose(1, 2))
        return attend(q[None], k[None], v[None])

    if not tokens:
        return State(start=start)
    model(torch.tensor(tokens, device=model.device), torch.arange(len(tokens), device=model.device), attention)
    return State(tuple(tokens), start, torch.stack(layers))
