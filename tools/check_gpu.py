"""Check this machine's GPUs within ten minutes: each fast path against the plain one, NCCL, and the speed.

It goes on past a failure, and ends with one Markdown table, for the manual or a bug report.

example: python -m tools.check_gpu
"""

import json
import platform
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from itertools import groupby
from pathlib import Path

import psutil
import torch

from hvdlm.cluster.cores import usable_cores
from hvdlm.cluster.gpus import gpu_count, require_kernels
from hvdlm.common.errors import UserError
from hvdlm.version import VERSION
from tools.bench.common import ROOT, parser

#: With more time, each check gets more too.
_USUAL_SECONDS = 570


@dataclass(frozen=True)
class Check:
    name: str
    command: list[str]
    seconds: float
    #: It measures a speed, so it must have the machine to itself.
    is_timed: bool = True


@dataclass(frozen=True)
class Row:
    name: str
    #: ok, skipped, FAILED, TIMED OUT or NOT RUN.
    result: str
    detail: str


def tests(name: str, file: str, selection: str, seconds: float = 220, is_timed: bool = False) -> Check:
    """Only that file is collected, since others import packages that a GPU machine may lack."""
    pytest = [sys.executable, "-m", "pytest", "-q", "--gpu", "--tb=short"]
    return Check(name, [*pytest, f"tests/{file}.py", "-k", selection], seconds, is_timed)


def speed(name: str, case: str, seconds: float, rehearse: bool) -> Check:
    return Check(name, [sys.executable, "-m", "tools.bench.gpu", case, *["--rehearse"] * rehearse], seconds)


def checks(rehearse: bool) -> list[Check]:
    """The most telling first, since time may run out on a machine with few cores."""
    return [
        tests("Compiled blocks", "model/test_fast_paths", "cuda_paths_equal and compiled"),
        tests("CUDA graph", "training/test_recorded_step", "a_cuda_graph_trains"),
        tests("Two ranks, resumed", "test_gpu", "gpu_trains_and_resumes"),
        tests("Attention kernels", "test_gpu", "attention_on_a_gpu"),
        tests("Eager pass", "model/test_fast_paths", "cuda_paths_equal and eager"),
        tests("Sampled softmax", "model/test_sampled_softmax", "stand_ins"),
        tests("Scoring", "model/test_fast_paths", "scoring_shared_prefixes"),
        tests("LoRA and a context", "training/test_adapters", "lora_on_a_gpu"),
        tests("Sharded weights", "sync/test_sharded_weights", "sharded_weights_on_gpus"),
        tests("Decoder adapters", "test_gpu", "adapter_on_a_gpu"),
        tests("A mixture, decoding", "test_gpu", "mixture_on_a_gpu"),
        tests("Horovod's NCCL", "cluster/test_jobs", "horovods_nccl"),
        speed("14 layers of 896", "default", 160, rehearse),
        speed("4 layers of 128", "small", 130, rehearse),
        tests("Chosen sizes", "training/test_recorded_step", "a_budget_on_a_gpu", 60, is_timed=True),
    ]


def run_checks(checks: Sequence[Check], seconds: float, logs: Path, at_once: int = 1) -> list[Row]:
    """Those that only compare results mostly compile, so they run side by side."""
    end, rows = time.monotonic() + seconds, list[Row]()
    logs.mkdir(parents=True, exist_ok=True)

    def run(number: int) -> Row:
        check = checks[number]
        print(f"{number + 1}/{len(checks)}: {check.name}", file=sys.stderr, flush=True)
        limit = min(check.seconds * max(1, seconds / _USUAL_SECONDS), end - time.monotonic())
        if limit <= 0:
            return Row(check.name, "NOT RUN", "no time was left; raise --minutes")
        return run_check(check, limit, logs / f"{number + 1}.log")

    for is_timed, numbers in groupby(range(len(checks)), key=lambda number: checks[number].is_timed):
        pool = ThreadPoolExecutor(1 if is_timed else at_once)
        try:
            rows += pool.map(run, numbers)
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C must not start the rest
    return rows


def run_check(check: Check, limit: float, log: Path) -> Row:
    with open(log, "w") as output:
        process = psutil.Popen(check.command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
    try:
        status = process.wait(limit)
    except psutil.TimeoutExpired:
        for started in [*process.children(recursive=True), process]:
            with suppress(psutil.Error):
                started.kill()
        process.wait()
        return Row(check.name, "TIMED OUT", f"after {limit:.0f} s; see {log}")
    lines = log.read_text(errors="replace").splitlines() or [""]
    if status:
        cause = next((line.removeprefix("E ").strip() for line in lines if line.startswith("E ")), lines[-1])
        return Row(check.name, "FAILED", f"{cause[:100]}; see {log}")
    if lines[-1].startswith("{"):
        figures = json.loads(lines[-1])
        return Row(check.name, "ok", ", ".join(_in_words(*each) for each in figures.items() if each[0] != "measure"))
    if "passed" not in lines[-1]:
        reasons = re.findall(r"SKIPPED \[\d+\] \S+ (.*)", "\n".join(lines))
        return Row(check.name, "skipped", reasons[0] if reasons else lines[-1])
    return Row(check.name, "ok", lines[-1])


def _in_words(key: str, value: float) -> str:
    if key == "mfu":
        return f"MFU {value:.1%}"
    return f"{key.replace('_', ' ')} {value:,.0f}" if value >= 1000 else f"{key.replace('_', ' ')} {value:.3g}"


def markdown(rows: Sequence[Row]) -> str:
    """Error messages stay text in their cell."""
    cells = [(row.name, row.result, re.sub(r"([\\|`*_<\[])", r"\\\1", row.detail)) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [("Check", "Result", "Detail"), ("---",) * 3, *cells])


def machine() -> list[Row]:
    versions = [f"hvdlm {VERSION}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("triton", "horovod"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    software = Row("Software", "ok", ", ".join(versions))
    try:
        devices = [torch.device("cuda", index) for index in range(gpu_count())]
        for device in devices:
            require_kernels(device)
    except UserError as error:
        return [software, Row("GPUs", "FAILED", str(error))]
    if not devices:
        return [software, Row("GPUs", "FAILED", "none is visible to this torch")]
    cards = [torch.cuda.get_device_properties(device) for device in devices]
    names = [f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB)" for card in cards]
    return [software, Row("GPUs", "ok", ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)))]


def main() -> int:
    flags = parser(__doc__)
    flags.add_argument("--minutes", type=float, default=_USUAL_SECONDS / 60)
    flags.add_argument("--logs", type=Path, default=Path("runs/check-gpu"))
    flags.add_argument("--rehearse", action="store_true", help="go on without a GPU, to check this script")
    args = flags.parse_args()
    rows = machine()
    if args.rehearse or all(row.result == "ok" for row in rows):
        rows += run_checks(checks(args.rehearse), 60 * args.minutes, args.logs, at_once=usable_cores())
    print(markdown(rows))
    return int(any(row.result not in ("ok", "skipped") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
