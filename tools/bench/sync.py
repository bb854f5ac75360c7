"""Perplexity, bytes and time of each way of syncing, over one epoch of configs/small.yaml's model. Needs root.

Each rank has a host of its own, a network namespace. Results are appended to OUT, and runs that are there are skipped.

example: python -m tools.bench.sync train.h5 dev.h5 sync.jsonl --plot sync.png
"""

import json
import os
import re
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import WEIGHTS
from hvdlm.reporting import metrics
from tools.bench.common import ROOT, TRAIN, parser, pinned, report, run_together, scratch, steady
from tools.netns import some_hosts

SMALL, SLOW_LINK = ROOT / "configs/small.yaml", ROOT / "configs/slow-link.yaml"
MODES: dict[str, list[Any]] = {
    "exact": [SMALL],
    "1-bit gradients": [SMALL, "sync.grad_bits=1"],
    "slow-link": [SLOW_LINK],
    "auto": [SMALL, "sync.reduce_type=param"],
}
#: The first averages come every step, so waiting is counted from here.
SETTLED_STEP = 120


@dataclass(frozen=True)
class Run:
    mode: str
    ranks: int
    seed: int = 0
    #: In tc's units. Runs with a link are timed, so nothing else may run beside them.
    link: str | None = None
    round: int = 0


RUNS = [
    *(Run("exact", 1, seed) for seed in (0, 1)),
    *(Run(mode, ranks, seed) for seed in (0, 1) for ranks in (4, 8) for mode in ("slow-link", "1-bit gradients")),
    *(Run(mode, ranks, 0, "100mbit", n) for n in range(3) for mode, ranks in [("exact", 1), ("auto", 2)]),
    Run("auto", 4, 0, "10mbit"),
]


def measure(run: Run, words: list[str]) -> dict[str, Any]:
    own_cores = run.link and run.ranks <= len(os.sched_getaffinity(0))
    with scratch() as folder, some_hosts(run.ranks, run.link) as hosts:
        variables = ["env", f"WORLD_SIZE={run.ranks}", f"MASTER_ADDR={hosts[0].address}"]
        command = [*TRAIN, *MODES[run.mode], *words, f"seed={run.seed}", f"run_dir={folder}"]
        starts = [[*(pinned(rank) if own_cores else []), *variables, f"RANK={rank}"] for rank in range(run.ranks)]
        seconds, _ = run_together(*(host.command(*start, *command) for host, start in zip(hosts, starts, strict=True)))
        record = list(metrics.read(folder))[-1]
        model_bytes = sum(weight.nbytes for weight in store.find(folder).tensors(WEIGHTS).values())
        sync = store.find(folder).config.sync
        return {
            **{key: getattr(sync, key) for key in ("sync_step", "grad_bits", "compress_bits", "overlap_steps")},
            **{key: record[key] for key in ("dev_ppl", "wire_bytes", "seconds")},
            "wall_seconds": seconds,
            "wait_share": steady(folder, min(SETTLED_STEP, record["step"] // 2), "wait_share"),
            "kernel_bytes": statistics.fmean(host.bytes_sent() for host in hosts),
            "ring_bytes": record["step"] * model_bytes * 2 * (run.ranks - 1) / run.ranks,
        }


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    exact = {row["seed"]: row["dev_ppl"] for row in rows if row["mode"] == "exact"}
    for color, mode in enumerate(["1-bit gradients", "slow-link", "auto"]):
        for ranks, marker in [(2, "^"), (4, "o"), (8, "s")]:
            if found := [row for row in rows if (row["mode"], row["ranks"]) == (mode, ranks)]:
                savings = [row["ring_bytes"] / row["kernel_bytes"] for row in found]
                costs = [100 * (row["dev_ppl"] / exact[row["seed"]] - 1) for row in found]
                axes.plot(savings, costs, marker, color=f"C{color}", label=f"{mode}, {ranks} ranks")
    axes.set(xlim=0, ylim=0, xlabel="Times fewer bytes than a float32 ring", ylabel="More dev perplexity, %")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=100)


def main() -> None:
    flags = parser(__doc__)
    for name in ("train", "dev", "out"):
        flags.add_argument(name, type=Path)
    flags.add_argument("--only", default="", help="a regular expression on `mode ranks seed link round`")
    flags.add_argument("--set", nargs="*", default=[], help="key=value for all runs, such as a smaller model")
    flags.add_argument("--plot", type=Path)
    args = flags.parse_args()
    rows = list(map(json.loads, args.out.read_text().splitlines())) if args.out.exists() else []
    for run in RUNS:
        key = {**asdict(run), "settings": args.set}
        wanted = re.search(args.only, " ".join(map(str, asdict(run).values())))
        if wanted and not any(key.items() <= row.items() for row in rows):
            rows.append({**key, **measure(run, [f"data.train={args.train}", f"data.dev={args.dev}", *args.set])})
            with open(args.out, "a") as file:
                print(json.dumps(rows[-1]), file=file)
            report("one epoch", **rows[-1])
    if args.plot:
        plot([row for row in rows if row["settings"] == args.set], args.plot)


if __name__ == "__main__":
    main()
