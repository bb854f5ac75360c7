"""Drawing text from a model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdlm.scoring.cache import KeyValueCache, State
from hvdlm.scoring.packed import window_start
from hvdlm.text.tokenizer import Ids


def draw(log_probs: Tensor, temperature: float, top_p: float, random: torch.Generator) -> list[int]:
    """One token for each row, from the most likely ones that make up `top_p` of the probability."""
    if not temperature:
        return log_probs.argmax(-1).tolist()
    scaled = (log_probs.double() - log_probs.amax(-1, keepdim=True)) / temperature
    probs, ids = scaled.softmax(-1).sort(descending=True)
    probs[:, 1:][probs.cumsum(-1)[:, :-1] >= top_p] = 0
    return ids.gather(1, torch.multinomial(probs, 1, generator=random))[:, 0].tolist()


def complete(
    cache: KeyValueCache,
    ids: Ids,
    prompts: Sequence[list[int]],
    max_tokens: int,
    temperature: float,
    top_p: float,
    random: torch.Generator,
) -> list[list[int]]:
    """Each prompt with its continuation, up to the end symbol."""
    texts = [[ids.bos, *prompt] for prompt in prompts]
    starts = [window_start(len(prompt), cache.model.config.max_len) for prompt in prompts]
    states = {i: cache.read(texts[i][start:-1], State(start=start)) for i, start in enumerate(starts)}
    banned = [i for i in (ids.bos, ids.unk) if i is not None and i != ids.eos]
    for _ in range(max_tokens):
        if not states:
            break
        log_probs, after = cache.step(list(states.values()), [texts[i][-1] for i in states])
        log_probs[:, banned] = -torch.inf
        drawn = draw(log_probs.cpu(), temperature, top_p, random)
        for i, token in zip(states, drawn, strict=True):
            texts[i].append(token)
        states = {i: state for i, state, token in zip(states, after, drawn, strict=True) if token != ids.eos}
    return texts
