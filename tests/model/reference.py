"""The model written the slow and obvious way: one sentence at a time, in textbook formulas."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode


def ngram_rows(prefix, size):
    """Stored models depend on this very hash."""
    c, b, a = ([-1, -1, *map(int, prefix)])[:-4:-1]
    unigram = (c + 1) * 1_000_000_007 % (2**31 - 1)
    bigram = (unigram + b + 2) * 1_000_000_007 % (2**31 - 1)
    trigram = (bigram + a + 2) * 1_000_000_007 % (2**31 - 1)
    return [bigram % size, trigram % size]


def log_probs(model, inputs):
    config, w, n = model.config, dict(model.named_parameters()), len(inputs)
    device = w["embedding.weight"].device

    def norm(x, name, kind=config.norm):
        x = x - x.mean(-1, keepdim=True) if kind == "layer" else x
        return x / (x.square().mean(-1, keepdim=True) + config.norm_eps).sqrt() * w[f"{name}.weight"] + w.get(
            f"{name}.bias", 0
        )

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def angles(dim, base=10_000):
        return torch.tensor([[t / base ** (i / dim) for i in range(0, dim, 2)] for t in range(n)], device=device)

    def rotate(x):
        a, even, odd = angles(x.shape[-1], config.rope_theta), x[..., 0::2], x[..., 1::2]
        return torch.cat([even * a.cos() - odd * a.sin(), even * a.sin() + odd * a.cos()], -1)

    x = w["embedding.weight"][torch.tensor(inputs)]
    if config.family == "plus":
        x = x + torch.stack(
            [w["ngrams.weight"][ngram_rows(inputs[: t + 1], len(w["ngrams.weight"]))].sum(0) for t in range(n)]
        )
    if config.position == "sinusoidal":
        x = x + torch.cat([angles(x.shape[1]).sin(), angles(x.shape[1]).cos()], -1)
    if "projection.weight" in w:
        x = linear(x, "projection")
    for block in (f"blocks.{layer}" for layer in range(config.layers)):
        qkv = linear(norm(x, f"{block}.attention_norm"), f"{block}.qkv")
        heads = qkv.view(n, -1, config.head_dim or config.dim // config.heads).transpose(0, 1)
        q, (k, v) = heads[: config.heads], heads[config.heads :].chunk(2)
        k, v = (part[[head * len(part) // config.heads for head in range(config.heads)]] for part in (k, v))
        if config.qk_norm:
            q, k = norm(q, f"{block}.q_norm", "rms"), norm(k, f"{block}.k_norm", "rms")
        if config.position == "rotary":
            q, k = rotate(q), rotate(k)
        scores = q @ k.mT / math.sqrt(q.shape[-1]) + torch.full((n, n), -math.inf, device=device).triu(1)
        x = x + linear((scores.softmax(-1) @ v).transpose(0, 1).reshape(n, -1), f"{block}.out")
        hidden = linear(norm(x, f"{block}.ffn_norm"), f"{block}.up")
        hidden = (
            hidden.relu()
            if config.activation == "relu"
            else F.silu(hidden[:, : config.ffn_dim]) * hidden[:, config.ffn_dim :]
        )
        x = x + linear(hidden, f"{block}.down")
    return (norm(x, "norm") @ w.get("head.weight", w["embedding.weight"]).T + w.get("head.bias", 0)).log_softmax(-1)


class Largest(TorchDispatchMode):
    """Notes the most elements that any operation returns."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def by_steps(lm, sentence):
    states, total, ids = [lm.start()], 0, [lm.bos_id, *lm.encode(sentence), lm.eos_id]
    for token, target in pairwise(ids):
        log_probs, states = lm.step(states, [token])
        total += log_probs[0, target].item()
    return total
