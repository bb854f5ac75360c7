"""The CPU cores and the memory that this process may use."""

import math
import os
from pathlib import Path

import psutil


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Count the cores within the CPU affinity and quota. Hyperthreads are left out, as they add no matmul speed."""
    limits = [len(usable_cpus()), psutil.cpu_count(logical=False) or math.inf]
    quota = Path("/sys/fs/cgroup/cpu.max")
    if quota.exists() and (fields := quota.read_text().split())[0].isdecimal():
        limits.append(int(fields[0]) / int(fields[1]))
    return max(1, int(min(limits)))


def memory_limit() -> int:
    """The machine's memory, or that of this process's control group (a container, a SLURM job) if it is less."""
    limits = [psutil.virtual_memory().total]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controller, group = line.split(":", 2)
        for folder in [Path(group), *Path(group).parents]:
            for name in ("memory.max", "memory.limit_in_bytes"):
                file = Path(f"/sys/fs/cgroup/{controller}{folder}/{name}")
                if file.exists() and (text := file.read_text().strip()).isdecimal():
                    limits.append(int(text))
    return min(limits)
