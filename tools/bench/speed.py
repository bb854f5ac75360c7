"""Training speed and memory on two CPU cores with the defaults: two ranks against two lone jobs, and against a release.

A run is timed for a few steps. With a sampled softmax, steps with the whole one are timed too, for their part.

example: python -m tools.bench.speed train.h5 --release ../hvdlm-1459f3d
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdlm.checkpoint import store
from hvdlm.config.sizing.rules import WHOLE_SOFTMAX
from hvdlm.reporting import metrics
from tools.bench.common import HOROVODRUN, TRAIN, cpu_name, parser, ratio, report, run_together, scratch, spread, steady

SKIP = 1
PAIR = [*HOROVODRUN, "2", *TRAIN]


@dataclass(frozen=True)
class Found:
    tokens_per_second: float
    #: Of rank 0.
    peak_bytes: int
    samples_softmax: bool


def timed(launchers: Sequence[Sequence[object]], words: Sequence[str]) -> Found:
    """Of some jobs at once, whose speeds are summed."""
    with scratch() as folder:
        runs = [folder / str(index) for index in range(len(launchers))]
        run_together(*([*start, *words, f"run_dir={run}"] for start, run in zip(launchers, runs, strict=True)))
        peak = list(metrics.read(runs[0]))[-1]["peak_memory_bytes"]
        return Found(
            sum(steady(run, SKIP) for run in runs), peak, bool(store.find(runs[0]).config.train.sampled_softmax)
        )


def measure(words: list[str], release: Path | None, lone_jobs: bool) -> dict[str, float]:
    """Those that are compared run next to each other."""
    figures = {}
    if lone_jobs:
        figures["two lone jobs"] = timed([TRAIN, TRAIN], words).tokens_per_second
    first = timed([PAIR], words)
    figures["two ranks"] = first.tokens_per_second
    if release:
        last = timed([PAIR], [*words, "train.sampled_softmax=0"]) if first.samples_softmax else first
        theirs = timed([["env", f"--chdir={release}", f"PYTHONPATH={release}", *PAIR]], words)
        per_token = (1 - WHOLE_SOFTMAX) / first.tokens_per_second + WHOLE_SOFTMAX / last.tokens_per_second
        figures |= {"the whole softmax": last.tokens_per_second, "a whole run": 1 / per_token}
        figures |= {"the release": theirs.tokens_per_second, "the release's peak": theirs.peak_bytes}
        figures["our peak"] = max(first.peak_bytes, last.peak_bytes)
    return figures


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("corpus", type=Path)
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--steps", type=int, default=6)
    flags.add_argument("--release", type=Path, help="a checkout of an earlier hvdlm")
    flags.add_argument("--no-lone-jobs", action="store_true")
    flags.add_argument("--set", nargs="*", default=[], help="key=value for all runs")
    args = flags.parse_args()
    words = [f"data.train={args.corpus.absolute()}", f"train.stop_after_steps={args.steps}", "log.every_steps=1"]
    report("cpu", model=cpu_name())
    rounds = defaultdict(list)
    for _ in range(args.rounds):
        release = args.release and args.release.absolute()
        for name, value in measure([*words, *args.set], release, not args.no_lone_jobs).items():
            rounds[name].append(value)
    report("tokens per second, and bytes", **{name: spread(values) for name, values in rounds.items()})
    pairs = [("two ranks", "two lone jobs"), ("a whole run", "the release"), ("our peak", "the release's peak")]
    for ours, theirs in pairs:
        if theirs in rounds:
            report(f"{ours} against {theirs}", **ratio(rounds[ours], rounds[theirs]))


if __name__ == "__main__":
    main()
