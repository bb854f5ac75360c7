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
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
import torch

from hvdlm.cluster.gpus import gpu_count, require_kernels
from hvdlm.errors import UserError
from hvdlm.version import VERSION
from tools.bench.common import ROOT, parser


@dataclass(frozen=True)
class Check:
    name: str
    command: list[str]
    seconds: float


@dataclass(frozen=True)
class Row:
    name: str
    #: ok, skipped, FAILED, TIMED OUT or NOT RUN.
    result: str
    detail: str


def tests(name: str, selection: str, seconds: float) -> Check:
    return Check(name, [sys.executable, "-m", "pytest", "-q", "--gpu", "--tb=short", "-k", selection], seconds)


def speed(name: str, case: str, seconds: float, rehearse: bool) -> Check:
    return Check(name, [sys.executable, "-m", "tools.bench.gpu", case, *["--rehearse"] * rehearse], seconds)


def checks(rehearse: bool) -> list[Check]:
    """The most telling first, since time may run out."""
    return [
        tests("Attention kernels", "attention_on_a_gpu", 60),
        tests("Eager pass", "cuda_paths_equal and eager", 40),
        tests("Compiled blocks", "cuda_paths_equal and compiled", 90),
        tests("CUDA graph", "a_cuda_graph_trains", 120),
        speed("24 layers of 1,024", "large", 150, rehearse),
        speed("4 layers of 128", "small", 150, rehearse),
        tests("Chosen sizes", "a_budget_on_a_gpu", 60),
        tests("Scoring", "scoring_shared_prefixes", 40),
        tests("Decoder adapters", "adapter_on_a_gpu", 40),
        tests("Horovod's NCCL", "horovods_nccl", 40),
        tests("Two ranks, resumed", "gpu_trains_and_resumes", 150),
        tests("LoRA and a context", "lora_on_a_gpu", 60),
        tests("Sharded weights", "sharded_weights_on_gpus", 90),
        speed("200,002 words", "words", 120, rehearse),
    ]


def run_checks(checks: Sequence[Check], seconds: float, logs: Path) -> list[Row]:
    end, rows = time.monotonic() + seconds, []
    logs.mkdir(parents=True, exist_ok=True)
    for number, check in enumerate(checks, 1):
        print(f"{number}/{len(checks)}: {check.name}", file=sys.stderr, flush=True)
        limit = min(check.seconds, end - time.monotonic())
        if limit <= 0:
            rows.append(Row(check.name, "NOT RUN", "no time was left; raise --minutes"))
        else:
            rows.append(run_check(check, limit, logs / f"{number}.log"))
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
    flags.add_argument("--minutes", type=float, default=9.5)
    flags.add_argument("--logs", type=Path, default=Path("runs/check-gpu"))
    flags.add_argument("--rehearse", action="store_true", help="go on without a GPU, to check this script")
    args = flags.parse_args()
    rows = machine()
    if args.rehearse or all(row.result == "ok" for row in rows):
        rows += run_checks(checks(args.rehearse), 60 * args.minutes, args.logs)
    print(markdown(rows))
    return int(any(row.result not in ("ok", "skipped") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
