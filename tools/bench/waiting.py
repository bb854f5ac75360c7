"""What a user waits for: the time to the dev perplexity that another trainer reaches on a share of the corpus.

The others have the shape that hvdlm gives such a run, and their best settings. hvdlm gets only the corpus and a budget,
which is an ever larger share of their time until it gets there. Times are of the whole command. Each job has one core,
and two run at a time, so that all meet an equally busy machine.

example: python -m tools.bench.waiting train.h5 dev.h5
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hvdlm
from hvdlm.config.sizing.shapes import Shape
from hvdlm.data.corpus import Corpus
from tools.bench.baselines import figures_in, llama_command, returnn_command
from tools.bench.common import TRAIN, cpu_name, parser, pinned, report, returnn_python, run_together, scratch

SHAPE = Shape(dim=192, layers=2, heads=6, ffn_dim=512)


def race(
    name: str, theirs: Callable[[Path], list[object]], shares: Sequence[float], core: int, args: argparse.Namespace
) -> None:
    with scratch() as folder:

        def timed(job: str, command: Sequence[object]) -> tuple[float, str]:
            cold = ["env", f"TORCHINDUCTOR_CACHE_DIR={folder / job}.cache"]  # so that each compiles for itself
            seconds, (output,) = run_together([*pinned(core), *cold, *command])
            return seconds, output

        their_seconds, output = timed("theirs", theirs(folder))
        target = figures_in(output)["dev_ppl"]
        report(name, seconds=their_seconds, **figures_in(output))
        for share in shares:
            run, minutes = folder / str(share), round(share * their_seconds / 60, 2)
            words = [f"data.train={args.train}", f"train.budget_minutes={minutes}", f"run_dir={run}"]
            seconds, _ = timed(str(share), [*TRAIN, *words])
            lm = hvdlm.load(run)
            dev, shape = lm.perplexity(args.dev), str(Shape.of(lm.module.config))
            figures = {"seconds": seconds, "share": seconds / their_seconds, "dev_ppl": dev.ppl}
            report(f"hvdlm against {name}", **figures, dev_word_ppl=dev.word_ppl, shape=shape)
            if dev.ppl <= target:
                break


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("train", type=Path)
    flags.add_argument("dev", type=Path)
    flags.add_argument("--epochs", type=float, default=0.333, help="of the other trainers")
    flags.add_argument("--llama-shares", type=float, nargs="+", default=[0.45, 0.55, 0.7, 1])
    flags.add_argument("--returnn-shares", type=float, nargs="+", default=[0.02, 0.03, 0.05, 0.1, 0.2, 0.5, 1])
    flags.add_argument("--returnn-lr", type=float, default=0.002)
    args = flags.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("this needs two cores")
    returnn_python()
    report("cpu", model=cpu_name())

    def llama(_: Path) -> list[object]:
        return [*llama_command(args.train, args.dev, SHAPE), "--epochs", args.epochs]

    def returnn(folder: Path) -> list[object]:
        train, dev = Corpus(args.train), Corpus(args.dev)
        return returnn_command(folder / "returnn", train, dev, SHAPE, args.epochs, args.returnn_lr)

    with ThreadPoolExecutor(2) as pool:
        races = [
            pool.submit(race, "transformers", llama, args.llama_shares, 0, args),
            pool.submit(race, "RETURNN", returnn, args.returnn_shares, 1, args),
        ]
    for each in races:
        each.result()


if __name__ == "__main__":
    main()
