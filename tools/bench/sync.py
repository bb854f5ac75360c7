"""Perplexity, bytes and time of each way of syncing, over one epoch of configs/small.yaml's model.

`--link` also runs two hosts, one core each, over a shaped link (needs root). Results are appended to OUT, and
runs that are already there are skipped.

example: python -m tools.bench.sync train.h5 dev.h5 sync.jsonl --link 100mbit --plot sync.png
"""

import json
import re
from pathlib import Path
from typing import Any

from hvdlm.reporting import metrics
from tools.bench.common import ROOT, TRAIN, parser, pinned, report, run_together, scratch
from tools.netns import two_hosts

SMALL, SLOW_LINK = ROOT / "configs/small.yaml", ROOT / "configs/slow-link.yaml"
EVERY_50 = [SMALL, "sync.reduce_type=param", "sync.sync_step=50"]
MODES: dict[str, list[Any]] = {
    "grad": [SMALL],
    "slow-link": [SLOW_LINK],
    "param every 50": EVERY_50,
    "plain averaging every 50": [*EVERY_50, "sync.outer_momentum=0", "sync.period_growth=null"],
    "a quarter of the data": [SMALL, "train.batch_tokens=512"],
}
#: Mode, ranks and seed.
RUNS = [
    *((mode, 4, seed) for seed in (0, 1) for mode in ("grad", "slow-link")),
    *((mode, ranks, 0) for ranks in (4, 2, 8) for mode in ("param every 50", "plain averaging every 50")),
    ("a quarter of the data", 1, 0),
]


def measure(
    mode: str, ranks: int, seed: int, link: str | None, words: list[str], train: Path, dev: Path
) -> dict[str, float]:
    source = {"path": str(train), "weight": 0.25 if mode == "a quarter of the data" else 1}
    with scratch() as run:
        command = [
            *TRAIN,
            *MODES[mode],
            *words,
            f"data.train={json.dumps(source)}",
            f"data.dev={dev}",
            f"seed={seed}",
            f"run_dir={run}",
        ]
        if ranks == 1:
            seconds, _ = run_together([*pinned(0), *command])
        elif link:
            with two_hosts(link) as hosts:
                variables = ["env", "WORLD_SIZE=2", f"MASTER_ADDR={hosts[0].address}"]
                seconds, _ = run_together(
                    *(h.command(*pinned(r), *variables, f"RANK={r}", *command) for r, h in enumerate(hosts))
                )
        else:
            seconds, _ = run_together([*command, f"--nproc={ranks}"])
        record = metrics.read(run)[-1]
    return {"wall_seconds": seconds, **{key: record[key] for key in ("dev_ppl", "bytes_sent", "seconds", "step")}}


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    by_bytes, by_ranks, by_time = figure.subplots(1, 3)
    local = sorted((row for row in rows if not row["link"] and row["ranks"] > 1), key=lambda row: row["ranks"])
    colors = {mode: f"C{index}" for index, mode in enumerate(MODES)}
    for mode in (mode for mode in MODES if any(row["mode"] == mode for row in local)):
        four = [(r["bytes_sent"] / 1e6, r["dev_ppl"]) for r in local if r["mode"] == mode and r["ranks"] == 4]
        first = [(r["ranks"], r["dev_ppl"]) for r in local if r["mode"] == mode and r["seed"] == 0]
        by_bytes.plot(*zip(*four, strict=True), "o", color=colors[mode], label=mode)
        by_ranks.plot(*zip(*first, strict=True), "o-", color=colors[mode])
    by_bytes.set(xscale="log", xlabel="A rank's payload in the epoch, MB", ylabel="Dev perplexity", title="On 4 ranks")
    by_ranks.set(xticks=[2, 4, 8], xlabel="Ranks", title="By the number of ranks")
    by_bytes.sharey(by_ranks)
    by_bytes.legend()
    for axes in (by_bytes, by_ranks):
        axes.grid(alpha=0.3)
    if linked := [row for row in rows if row["link"]]:
        names = ["one host" if row["ranks"] == 1 else f"two hosts,\n{row['mode']}" for row in linked]
        bars = by_time.barh(names, [row["wall_seconds"] for row in linked], color="grey")
        by_time.bar_label(bars, [f"perplexity\n{row['dev_ppl']:.2f}" for row in linked], padding=4)
        by_time.margins(x=0.3)
        by_time.set(xlabel="Seconds for the epoch", title=f"Over {linked[0]['link']}")
    figure.savefig(path, dpi=100)


def main() -> None:
    flags = parser(__doc__)
    for name in ("train", "dev", "out"):
        flags.add_argument(name, type=Path)
    flags.add_argument("--link", help="a rate in tc's units, such as 100mbit")
    flags.add_argument("--only", default="", help="a regular expression on `mode ranks seed link`")
    flags.add_argument("--set", nargs="*", default=[], help="key=value for all runs, such as a smaller model")
    flags.add_argument("--plot", type=Path)
    args = flags.parse_args()
    runs: list[tuple[str, int, int, str | None]] = [(*run, None) for run in RUNS]
    runs += [(mode, ranks, 0, args.link) for mode, ranks in [("grad", 1), ("slow-link", 2), ("grad", 2)] if args.link]
    rows = list(map(json.loads, args.out.read_text().splitlines())) if args.out.exists() else []
    for run in runs:
        key = dict(zip(("mode", "ranks", "seed", "link"), run, strict=True), settings=args.set)
        if re.search(args.only, " ".join(map(str, run))) and not any(key.items() <= row.items() for row in rows):
            rows.append({**key, **measure(*run, args.set, args.train, args.dev)})
            with open(args.out, "a") as file:
                print(json.dumps(rows[-1]), file=file)
            report("one epoch", **rows[-1])
    if args.plot:
        plot([row for row in rows if row["settings"] == args.set], args.plot)


if __name__ == "__main__":
    main()
