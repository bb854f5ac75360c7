"""The CPU cores that this process may use."""

import math
import os
from pathlib import Path

import psutil


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Hyperthreads do not speed matrix products up, and a container's CPU quota does not show in its affinity."""
    limits = [len(usable_cpus()), psutil.cpu_count(logical=False) or math.inf]
    quota = Path("/sys/fs/cgroup/cpu.max")
    if quota.exists() and (fields := quota.read_text().split())[0].isdecimal():
        limits.append(int(fields[0]) / int(fields[1]))
    return max(1, int(min(limits)))
