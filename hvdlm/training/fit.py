"""Training from Python."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hvdlm.cluster.hosts import keep_freed_memory
from hvdlm.console import notes
from hvdlm.overrides import build, from_file, from_mapping
from hvdlm.training.signals import Signals
from hvdlm.training.start import train


def fit(config: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Path:
    """Train or resume as `hvdlm-train` does, and return the run directory.

    `config` is a YAML file, and `overrides` holds dotted or nested keys. An interrupt saves and returns.
    """
    given = {**(from_file(Path(config)) if config else {}), **from_mapping(overrides or {})}
    threads = torch.get_num_threads()
    try:
        with notes():
            train(given, os.environ, Signals(), time.time())
    finally:
        torch.set_num_threads(threads)
        keep_freed_memory(1 << 26)  # as much as glibc would keep by itself
    return Path(build(given).run_dir).expanduser()
