"""The strongest trainer that we can write on transformers: its Llama, compiled, on packed rows, with Muon.

Sentences are packed into rows without padding between them, and do not see each other. The embedding and the output
layer have AdamW at rates of their own. The rates fall to zero, and the last line has the dev perplexity.

example: python -m tools.bench.llama_peer train.h5 dev.h5 --layers 2 --dim 192 --heads 6 --ffn-dim 512 --epochs 0.33
"""

import argparse
import json
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from hvdlm.common.counts import Position
from hvdlm.common.lengths import positions_of
from hvdlm.data.batches import fill, gather
from hvdlm.data.corpus import Corpus
from hvdlm.data.order import Order, Windows
from hvdlm.training.mixed_precision import cpu_has_bf16
from tools.bench.common import parser

#: Steps that are left out of the speed.
_SKIP = 10
_WARM_UP = 0.03


class Muon(torch.optim.Optimizer):
    """As torch's with `match_rms_adamw`. That one takes one matrix at a time, and bf16 even where it is emulated."""

    def __init__(self, matrices: list[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        groups = [{"params": [matrix for matrix in matrices if matrix.shape == shape]} for shape in shapes]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype
        self._momenta = [torch.zeros_like(torch.stack(group["params"])) for group in groups]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, momentum in zip(self.param_groups, self._momenta, strict=True):
            matrices, size = group["params"], 0.2 * max(momentum.shape[1:]) ** 0.5
            grads = torch.stack([matrix.grad for matrix in matrices])
            change = grads.copy_(self._orthogonalized(grads.lerp_(momentum.lerp_(grads, 0.1), 0.9)))
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(matrices, change.unbind(), alpha=size * group["lr"])

    def _orthogonalized(self, stack: Tensor) -> Tensor:
        if stack.shape[1] > stack.shape[2]:
            return self._orthogonalized(stack.mT).mT
        x = stack.to(self._dtype)
        x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return x


def packed(rows: list[Windows], corpus: Corpus, height: int, width: int) -> Tensor:
    """[3, height, width]: the inputs, their positions and their targets."""
    batch = gather(np.concatenate(rows), [corpus], corpus.tokenizer.ids.bos)
    filled = np.zeros(height, np.int64)
    filled[: len(rows)] = [row["length"].sum() for row in rows]
    result = np.zeros((3, height, width), np.int64)
    result[2] = -100
    result[:, np.arange(width) < filled[:, None]] = batch.inputs, positions_of(batch.lengths), batch.targets
    return torch.from_numpy(result)


def batches(corpus: Corpus, order: Order, tokens: int, width: int) -> Iterator[tuple[float, Tensor]]:
    """Each with the share of the run that is done. Many steps are packed at once, so that the rows are full."""
    height, done = max(1, tokens // width), 0.0
    random = np.random.default_rng(order.seed)
    for pool in order.steps(Position(), 64 * tokens):
        rows = fill(pool.windows, width)
        rows = [rows[index] for index in random.permutation(len(rows))]
        for first in range(0, len(rows), height):
            progress = done + (pool.done - done) * min(1, (first + height / 2) / len(rows))
            yield progress, packed(rows[first : first + height], corpus, height, width)
        done = pool.done


def summed_loss(model: Any, batch: Tensor) -> Tensor:
    inputs, positions, targets = batch
    places = torch.arange(inputs.shape[1], device=batch.device)
    visible = (places <= places[:, None]) & (places >= (places - positions)[:, :, None])
    logits = model(inputs, attention_mask=visible[:, None], position_ids=positions, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def arguments() -> argparse.Namespace:
    flags = parser(__doc__)
    flags.add_argument("train")
    flags.add_argument("dev")
    for name in ("layers", "dim", "heads", "ffn-dim"):
        flags.add_argument(f"--{name}", type=int, required=True)
    flags.add_argument("--epochs", type=float, default=1)
    flags.add_argument("--batch-tokens", type=int, default=4096)
    flags.add_argument("--pass-tokens", type=int, default=1024, help="on a GPU, give --batch-tokens")
    flags.add_argument("--row", type=int, default=64, help="a longer sentence is trained in parts")
    flags.add_argument("--lr", type=float, default=0.006)
    flags.add_argument("--embedding-lr", type=float, default=6, help="as a multiple of --lr")
    flags.add_argument("--head-lr", type=float, default=1, help="as a multiple of --lr")
    flags.add_argument("--weight-decay", type=float, default=0.1)
    flags.add_argument("--init", type=float, default=0.02)
    flags.add_argument("--compile", choices=["no", "default", "reduce-overhead"], default="default")
    flags.add_argument("--steps", type=int, help="stop after so many, for a timing")
    flags.add_argument("--seed", type=int, default=0)
    return flags.parse_args()


def main() -> None:
    args = arguments()
    train, dev = Corpus(args.train), Corpus(args.dev)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if device.type == "cuda" or cpu_has_bf16() else torch.float32
    torch.manual_seed(args.seed)
    shape = {"num_hidden_layers": args.layers, "num_attention_heads": args.heads, "intermediate_size": args.ffn_dim}
    config = LlamaConfig(
        vocab_size=train.tokenizer.ids.size, hidden_size=args.dim, initializer_range=args.init, **shape
    )
    model = LlamaForCausalLM(config).to(device)

    def group(weights: list[Tensor], factor: float, decay: float) -> dict[str, Any]:
        return {"params": weights, "lr": factor * args.lr, "weight_decay": decay / factor}

    groups = [
        group([model.model.embed_tokens.weight], args.embedding_lr, args.weight_decay),
        group([model.lm_head.weight], args.head_lr, args.weight_decay),
        group([weight for weight in model.parameters() if weight.dim() == 1], 1, 0),
    ]
    matrices = [weight for weight in model.model.layers.parameters() if weight.dim() == 2]
    optimizers = [
        torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True),
        Muon(matrices, args.lr, args.weight_decay, dtype),
    ]
    peaks = [(each, each["lr"]) for optimizer in optimizers for each in optimizer.param_groups]
    in_precision = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    loss_of = summed_loss if args.compile == "no" else torch.compile(summed_loss, dynamic=False, mode=args.compile)

    order = Order([train], [1], args.seed, args.epochs, 1, args.row)
    began, tokens = 0.0, 0
    for step, (done, batch) in enumerate(batches(train, order, args.batch_tokens, args.row), 1):
        for each, peak in peaks:
            each["lr"] = peak * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
        tokens += int((batch[2] >= 0).sum())
        batch = batch.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else batch
        model.zero_grad()
        for part in batch.split(args.pass_tokens // args.row, 1):
            with in_precision:
                loss = loss_of(model, part.contiguous()) / args.batch_tokens
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        if step == _SKIP:
            norm.item()  # waits for a GPU
            began, tokens = time.perf_counter(), 0
        if step == args.steps:
            break
    norm.item()
    figures = {"tokens_per_second": tokens / (time.perf_counter() - began)}

    if not args.steps:
        whole = batches(dev, Order([dev], [1], 0, 1, 1, dev.longest), args.pass_tokens, dev.longest)
        with torch.no_grad(), in_precision:
            nll = sum(summed_loss(model, batch.to(device)).item() for _, batch in whole)
        figures |= {"dev_ppl": math.exp(nll / len(dev.tokens)), "dev_word_ppl": math.exp(nll / (dev.words + len(dev)))}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
