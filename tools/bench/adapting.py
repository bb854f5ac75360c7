"""What an elastic launch costs an undisturbed run, and how well `sync.rank_weights=auto` serves unequal ranks.

example: python -m tools.bench.adapting train.h5
"""

import socket
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tools.bench.common import (
    HOROVODRUN,
    ROOT,
    TRAIN,
    parser,
    pinned,
    ratio,
    report,
    run_together,
    scratch,
    spread,
    steady,
)

SKIP, STEPS = 25, 55
HAND_SET = ["[2,1]", "[3,1]", "[4,1]"]


def words(corpus: Path, run: Path) -> list[object]:
    limits = [f"train.stop_after_steps={STEPS}", "log.every_steps=5", "log.tensorboard=false"]
    model = [ROOT / "configs/small.yaml", "train.precision=fp32"]  # uncompiled, so that new shares cost no time
    return [*TRAIN, *model, f"data.train={corpus}", f"run_dir={run}", *limits]


def under_horovodrun(corpus: Path, elastic: bool) -> float:
    with scratch() as folder:
        hosts = folder / "hosts"
        hosts.write_text("#!/bin/sh\necho localhost:2\n")
        hosts.chmod(0o755)
        flags = ["--min-np", 1, "--host-discovery-script", hosts, "--network-interface", "lo"] if elastic else []
        run_together([*HOROVODRUN, 2, *flags, *words(corpus, folder / "run")])
        return steady(folder / "run", 5)


@contextmanager
def second_core_shared_by_three() -> Iterator[None]:
    spinners = [subprocess.Popen([*pinned(1), "sh", "-c", "while :; do :; done"]) for _ in range(2)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def unequal(corpus: Path, weights: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables = ["env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={probe.getsockname()[1]}"]
    with scratch() as run, second_core_shared_by_three():
        command = [*words(corpus, run), f"sync.rank_weights={weights}"]
        run_together(*([*pinned(rank), *variables, f"RANK={rank}", *command] for rank in range(2)))
        return steady(run, SKIP)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("corpus", type=Path)
    flags.add_argument("--rounds", type=int, default=3)
    args = flags.parse_args()
    speeds = defaultdict(list)
    for _ in range(args.rounds):
        speeds["static"].append(under_horovodrun(args.corpus, elastic=False))
        speeds["elastic"].append(under_horovodrun(args.corpus, elastic=True))
        for weights in [*HAND_SET, "auto"]:
            speeds[weights].append(unequal(args.corpus, weights))
    report("tokens a second", **{name: spread(values) for name, values in speeds.items()})
    report("elastic against static", **ratio(speeds["elastic"], speeds["static"]))
    best = max(HAND_SET, key=lambda weights: spread(speeds[weights])["median"])
    report(f"auto against {best}", **ratio(speeds["auto"], speeds[best]))


if __name__ == "__main__":
    main()
