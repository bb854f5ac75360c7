"""What the benchmarks share."""

import argparse
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvdlm.reporting import metrics

ROOT = Path(__file__).parents[2]
TRAIN = [sys.executable, "-m", "hvdlm.train"]
HOROVODRUN = [sys.executable, "-m", "horovod.runner.launch", "-np"]
RETURNN = "returnn==1.20261022.211313"


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="hvdlm-bench-") as folder:
        yield Path(folder)


#: Runs a command of hvdlm's, and then prints the peak of its resident memory, and its private memory at the end.
_MEASURED = """
import importlib, pathlib, re, sys
status = importlib.import_module("hvdlm.cli." + sys.argv[1]).main(sys.argv[2:])
print(*re.findall(r"VmHWM.*|RssAnon.*", pathlib.Path("/proc/self/status").read_text()))
sys.exit(status)
"""


def measured(command: str) -> list[str]:
    return [sys.executable, "-c", _MEASURED, command]


def peak_bytes(output: str) -> list[int]:
    """Of each process that was `measured`."""
    return [1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", output)]


def script(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def run_together(*commands: Sequence[object], threads: int | None = 1) -> tuple[float, list[str]]:
    """Run the commands at the same time. Returns the seconds until the last has ended, and their outputs."""
    env = {**os.environ, "OMP_NUM_THREADS": str(threads)} if threads else None
    start, outputs = time.perf_counter(), []
    logs = [tempfile.TemporaryFile("w+") for _ in commands]  # noqa: SIM115
    jobs = [
        subprocess.Popen(list(map(str, c)), stdout=f, stderr=f, env=env) for c, f in zip(commands, logs, strict=True)
    ]
    for job, log in zip(jobs, logs, strict=True):
        with log:
            job.wait()
            log.seek(0)
            outputs.append(log.read())
        if job.returncode:
            for other in jobs:
                other.terminate()
            sys.exit(f"{job.args!r} failed:\n{outputs[-1][-3000:]}")
    return time.perf_counter() - start, outputs


def cpu_name() -> str:
    fields = dict(re.findall(r"^([\w ]+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return f"{fields.get('model name')}, family {fields.get('cpu family')}, model {fields.get('model')}"


def pinned(index: int) -> list[str]:
    return ["taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[index])]


def steady(run: Path, skip: int, key: str = "tokens_per_second", until: float = math.inf) -> float:
    """A figure of a run's step records after step `skip` and up to `until`, averaged over time."""
    records = [r for r in metrics.read(run) if r["event"] == "step" and skip < r["step"] <= until]
    return statistics.fmean([r[key] for r in records], [r["tokens"] / r["tokens_per_second"] for r in records])


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """Round by round, so that a machine whose speed drifts treats both alike."""
    return spread([a / b for a, b in zip(ours, theirs, strict=True)])


def report(name: str, **figures: Any) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps({"measure": name, **rounded}), flush=True)


def returnn_python() -> Path:
    """RETURNN in an environment of its own, which sees our torch, so that both run the same kernels."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdlm" / RETURNN.replace("==", "-")
    python = home / "bin/python"
    if not any(home.glob("lib/*/site-packages/returnn")):
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        ours = next(entry for entry in sys.path if entry.endswith("site-packages"))
        (next(home.glob("lib/*/site-packages")) / "ours.pth").write_text(ours)
        subprocess.run([python, "-m", "pip", "install", "--quiet", RETURNN, "dm-tree"], check=True, stdout=sys.stderr)
    return python


def returnn_tool(name: str) -> Path:
    """RETURNN's tools come only in its source archive."""
    home = returnn_python().parents[1]
    if not any(home.glob("returnn-*/tools")):
        options = ["--quiet", "--no-deps", "--no-binary=returnn", "--no-build-isolation", f"--dest={home}"]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, RETURNN], check=True, stdout=sys.stderr)
        shutil.unpack_archive(next(home.glob("returnn-*.tar.gz")), home)
    return next(home.glob("returnn-*/tools")) / name
