"""Training speed on one GPU, against a plain loop in bf16. Speed does not depend on the text, so it makes one up.

example: python -m tools.bench.gpu
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from hvdlm.data.writer import write_corpus
from hvdlm.reporting import metrics
from hvdlm.text.tokenizer import Encoded, Specials
from hvdlm.text.vocabularies import Words
from tools.bench.common import ROOT, TRAIN, parser, report, run_together, scratch, steady

SKIP = 10


def made_up_corpus(path: Path, vocab_size: int, sentences: int = 100_000) -> Path:
    """Zipfian ids, in sentences of about LibriSpeech's mean length of 23."""
    random = np.random.default_rng(0)
    lengths = 2 + random.gamma(2.0, 10.5, sentences).astype(np.int64)
    tokens = (2 + random.zipf(1.2, lengths.sum()) % (vocab_size - 2)).astype(np.int32)
    tokens[lengths.cumsum() - 1] = 0
    names = ["</s>", "<unk>", *(f"w{i}" for i in range(2, vocab_size))]
    tokenizer = Words.from_table({name: i for i, name in enumerate(names)}, Specials())
    write_corpus(
        path, [Encoded(tokens, lengths, len(tokens) - sentences, 5 * len(tokens))], tokenizer, "the made-up text"
    )
    return path


def ours(run: Path, steps: int, *words: object) -> dict[str, float]:
    common = [f"run_dir={run}", f"train.stop_after_steps={steps}", f"log.every_steps={SKIP}", "train.epochs=9"]
    run_together([*TRAIN, *words, *common], threads=None)
    last = metrics.read(run)[-1]
    keys = ["tokens_per_second", "padding_share"] + ["mfu"] * ("mfu" in last)
    fallbacks = (run / "train.log").read_text().count("does not work here")
    return {
        **{key: steady(run, SKIP, key) for key in keys},
        "peak_gb": last["peak_memory_bytes"] / 1e9,
        "fallbacks": fallbacks,
    }


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--steps", type=int, default=60)
    flags.add_argument("--rehearse", action="store_true", help="tiny sizes on any device, to check this script")
    args = flags.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("no GPU is visible; the GPU figures stay not measured")
    shrink = 16 if args.rehearse else 1
    with scratch() as folder:
        corpus = made_up_corpus(folder / "pieces.h5", 10_025 // shrink)
        for dim, batch, graphs in [(1024, 32_768, False), (512, 4096, False), (512, 4096, True)]:
            layers, width, batch = 24 // shrink, dim // shrink, batch // shrink
            words = [f"data.train={corpus}", f"model.layers={layers}", f"model.dim={width}", "model.heads=8"]
            words += [f"model.ffn_dim={round(width / 24) * 64}", "model.tie_embeddings=true", "model.qk_norm=false"]
            words += [
                "optim.name=adamw",
                "optim.lr=0.0003",
                f"train.batch_tokens={batch}",
                f"train.cuda_graphs={graphs}",
            ]
            figures = ours(folder / f"{dim}-{graphs}", args.steps, *words)
            if not graphs:
                shape = [layers, width, 8, 4 * width, batch, SKIP, args.steps]
                output = run_together([sys.executable, "-m", "tools.bench.plain_loop", corpus, *shape], threads=None)[
                    1
                ][0]
                plain = json.loads(output.splitlines()[-1])["tokens_per_second"]
            report(
                f"{layers} x {width}, {batch} tokens",
                graphs=graphs,
                against_plain=figures["tokens_per_second"] / plain,
                **figures,
            )
        corpus = made_up_corpus(folder / "words.h5", 200_002 // shrink**2)
        words = [f"data.train={corpus}", f"data.dev={corpus}", f"train.batch_tokens={8192 // shrink**2}"]
        words += [f"model.layers={96 // shrink**2 or 1}", "train.activation_checkpointing=true", "data.epoch_split=1"]
        figures = ours(folder / "deep", args.steps, ROOT / "configs/librispeech-word-96x512.yaml", *words)
        report("the 2019 word model", minutes_for_85m_tokens=85e6 / 60 / figures["tokens_per_second"], **figures)


if __name__ == "__main__":
    main()
