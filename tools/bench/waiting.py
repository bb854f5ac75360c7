"""What a user waits for: the time to the dev perplexity that RETURNN has after one epoch, at its best rate.

Each trainer has one core, and its rate decays to zero over its run. Ours has default settings, and ever larger shares
of the corpus until it gets there. Two jobs run at a time, so that all meet an equally busy machine.

example: python -m tools.bench.waiting train.h5 dev.h5
"""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from hvdlm.data.corpus import Corpus
from hvdlm.reporting import metrics
from tools.bench.baselines import figures_in, our_shape, returnn_command
from tools.bench.common import TRAIN, cpu_name, parser, report, returnn_python, run_together, scratch

WIDTH = 128
SHARES = (0.3, 0.4, 0.5, 0.6, 0.8, 1)


def returnn(train: Path, dev: Path, lr: float) -> dict[str, float]:
    with scratch() as folder:
        command = returnn_command(folder / "run", Corpus(train), WIDTH, "fp32", 0, None, Corpus(dev), lr)
        _, (output,) = run_together(command)
    figures = figures_in(output)
    report("RETURNN, one epoch", lr=lr, **figures)
    return figures


def ours(train: Path, dev: Path, share: float) -> dict[str, float]:
    source = json.dumps({"path": str(train), "weight": share})
    with scratch() as run:
        run_together([*TRAIN, *our_shape(WIDTH), f"data.train={source}", f"data.dev={dev}", f"run_dir={run}"])
        record = list(metrics.read(run))[-1]
    figures = {key: record[key] for key in ("dev_ppl", "seconds")}
    report("hvdlm", share=share, **figures)
    return figures


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("train", type=Path)
    flags.add_argument("dev", type=Path)
    flags.add_argument("--rates", type=float, nargs="+", default=[0.002, 0.004, 0.008], help="RETURNN's")
    args = flags.parse_args()
    returnn_python()
    with ThreadPoolExecutor(2) as pool:
        theirs = [pool.submit(returnn, args.train, args.dev, lr) for lr in args.rates]
        attempts: list[Future[dict[str, float]]] = [pool.submit(ours, args.train, args.dev, share) for share in SHARES]
        target = min((job.result() for job in theirs), key=lambda figures: figures["dev_ppl"])
        reached = next((job.result() for job in attempts if job.result()["dev_ppl"] <= target["dev_ppl"]), None)
        pool.shutdown(cancel_futures=True)
    share_of_time = reached and reached["seconds"] / target["seconds"]
    report("time to RETURNN's perplexity", cpu=cpu_name(), target=target["dev_ppl"], share_of_its_time=share_of_time)


if __name__ == "__main__":
    main()
