"""What a user waits for: the time to the dev perplexity that another trainer has after one epoch, at its best rate.

Each trainer has one core, and its rate decays to zero over its run. Ours has default settings, and ever larger shares
of the corpus until it gets there. Times are of the whole command. Two jobs run at a time, so that all meet an equally
busy machine: two rates of the others, and two seeds of ours.

example: python -m tools.bench.waiting train.h5 dev.h5
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hvdlm.data.corpus import Corpus
from hvdlm.reporting import metrics
from tools.bench.baselines import figures_in, our_shape, plain_command, returnn_command
from tools.bench.common import TRAIN, cpu_name, parser, report, returnn_python, run_together, scratch
from tools.bench.speed import Round

WIDTH = 128
RATES = (0.001, 0.0014, 0.002, 0.004, 0.008)
SEEDS = (0, 1)
SHARES = (0.05, 0.075, 0.1, 0.125, 0.15, 0.175, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.8, 1)
Figures = dict[str, float]


def theirs(name: str, train: Path, dev: Path, precision: str, lr: float) -> Figures:
    with scratch() as folder:
        if name == "plain":
            command = [*plain_command(train, WIDTH, precision, 1, 0), lr, dev]
        else:
            command = returnn_command(folder / "run", Corpus(train), WIDTH, precision, 0, None, Corpus(dev), lr)
        seconds, (output,) = run_together(command)
    figures = {"dev_ppl": figures_in(output)["dev_ppl"], "seconds": seconds}
    report(f"{name}, one epoch", precision=precision, lr=lr, **figures)
    return figures


def ours(family: str, train: Path, dev: Path, target: float) -> list[Figures]:
    """The attempts up to the first that reaches `target`. Each has the figures of its worse and its slower seed."""
    attempts = []
    for share in SHARES:
        command = [*TRAIN, *our_shape(WIDTH), f"model.family={family}", f"train.epochs={share}"]
        command += [f"data.train={train}", f"data.dev={dev}"]
        with scratch() as folder:
            runs = {seed: folder / str(seed) for seed in SEEDS}
            seconds, _ = run_together(*([*command, f"seed={seed}", f"run_dir={run}"] for seed, run in runs.items()))
            dev_ppl = max(list(metrics.read(run))[-1]["dev_ppl"] for run in runs.values())
        attempts.append({"dev_ppl": dev_ppl, "seconds": seconds})
        report(family, share=share, **attempts[-1])
        if dev_ppl <= target:
            break
    return attempts


def faster_precision(name: str, train: Path) -> str:
    with scratch() as folder:
        speeds = Round(train, WIDTH, folder).baseline_speeds(name)
    return max(speeds, key=lambda precision: speeds[precision])


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("train", type=Path)
    flags.add_argument("dev", type=Path)
    flags.add_argument("--rates", type=float, nargs="+", default=RATES, help="of the other trainers")
    args = flags.parse_args()
    returnn_python()
    precisions = {name: faster_precision(name, args.train) for name in ("returnn", "plain")}
    with ThreadPoolExecutor(2) as pool:
        jobs = {
            name: [pool.submit(theirs, name, args.train, args.dev, precision, lr) for lr in args.rates]
            for name, precision in precisions.items()
        }
    best = {name: min((job.result() for job in jobs[name]), key=lambda found: found["dev_ppl"]) for name in jobs}
    lowest = min(figures["dev_ppl"] for figures in best.values())
    families = {family: ours(family, args.train, args.dev, lowest) for family in ("llama", "plus")}
    for name, target in best.items():
        for family, attempts in families.items():
            reached = next((each for each in attempts if each["dev_ppl"] <= target["dev_ppl"]), None)
            share_of_time = reached and reached["seconds"] / target["seconds"]
            report(f"{family} against {name}", cpu=cpu_name(), target=target["dev_ppl"], share_of_time=share_of_time)


if __name__ == "__main__":
    main()
