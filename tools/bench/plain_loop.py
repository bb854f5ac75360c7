"""The baseline that a user would write: nn.TransformerEncoder, eager, on length-sorted padded batches.

usage: plain_loop.py CORPUS.h5 fp32|bf16|fp16 LAYERS DIM HEADS FFN_DIM BATCH_TOKENS SKIPPED_STEPS STEPS
"""

import json
import random
import sys
import time
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from hvdlm.data.corpus import Corpus


def batches(corpus: Corpus, size: int) -> list[list[torch.Tensor]]:
    """Of up to `size` real tokens, as ours are."""
    offsets, bos = corpus.offsets[:200_001].tolist(), corpus.tokenizer.ids.bos
    sentences = [torch.tensor([bos, *corpus.tokens[a:b][:512].tolist()]) for a, b in pairwise(offsets)]
    result: list[list[torch.Tensor]] = [[]]
    tokens = 0
    for sentence in sorted(sentences, key=len):
        if (tokens := tokens + len(sentence) - 1) > size:
            result.append([])
            tokens = len(sentence) - 1
        result[-1].append(sentence)
    random.Random(0).shuffle(result)
    return result


def targets_in(batch: list[torch.Tensor]) -> int:
    return sum(len(sentence) - 1 for sentence in batch)


def main() -> None:
    _, path, precision, *numbers = sys.argv
    corpus = Corpus(path)
    layers, dim, heads, ffn_dim, size, skip, steps = map(int, numbers)
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    embedding = nn.Embedding(corpus.tokenizer.ids.size, dim, device=device)
    nn.init.normal_(embedding.weight, std=0.02)
    layer = nn.TransformerEncoderLayer(dim, heads, ffn_dim, 0.0, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(dim), enable_nested_tensor=False).to(device)
    positions = (torch.arange(512)[:, None] / 10_000 ** (torch.arange(dim) / dim)).sin().to(device)
    parameters = [*embedding.parameters(), *encoder.parameters()]
    optimizer = torch.optim.AdamW(parameters, fused=True)

    def mean_loss(batch: list[torch.Tensor]) -> torch.Tensor:
        ids = nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-1).to(device)
        inputs, targets = ids[:, :-1].clamp(min=0), ids[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1], device=device)
        with torch.autocast(device.type, dtype, enabled=precision != "fp32"):
            hidden = encoder(embedding(inputs) * dim**0.5 + positions[: inputs.shape[1]], mask, is_causal=True)
            return F.cross_entropy(F.linear(hidden, embedding.weight).flatten(0, 1), targets.flatten(), ignore_index=-1)

    epoch = batches(corpus, size)
    start, tokens = 0.0, 0
    for step, batch in enumerate((epoch * steps)[:steps], 1):
        loss = mean_loss(batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        tokens += targets_in(batch)
        if step in (skip, steps):
            loss.item()
        if step == skip:
            start, tokens = time.perf_counter(), 0
    print(json.dumps({"tokens_per_second": tokens / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
