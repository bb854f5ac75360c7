"""Measuring a job's network and devices, and recommending sync settings for them."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from hvdlm.cluster.communicator import Communicator
from hvdlm.cluster.connect import Cluster
from hvdlm.config import Config
from hvdlm.model.ngrams import REACH
from hvdlm.model.transformer import Transformer, new_model
from hvdlm.reporting.advice import recommend
from hvdlm.training.arithmetic import Arithmetic, choose_arithmetic, choose_for_cpu, cpu_has_bf16
from hvdlm.training.backprop import Backprop
from hvdlm.training.memory import require_room


def examine(cluster: Cluster, config: Config, vocab_size: int) -> dict[str, Any]:
    comm = cluster.comm
    with comm.together():
        require_room(config, vocab_size, cluster.device, comm.size)
        model = new_model(config.model, vocab_size, config.seed).to(cluster.device)
        arithmetic = choose_arithmetic(config, cluster.device, choose_for_cpu(config.model, cpu_has_bf16(), 0))
    seconds = max(comm.gather_json(_step_seconds(model, config, arithmetic, comm.size), "step"))
    row = {"launcher": cluster.launcher, "backend": comm.backend, "world_size": comm.size}
    row.update({f"{name}s": [getattr(m, name) for m in cluster.members] for name in ("host", "device", "interface")})
    latency, rate = _link(comm, cluster.device) if comm.size > 1 else (0.0, math.inf)
    exchange = 4 * _exchanged(model, config) / rate
    row.update(latency_ms=1000 * latency, bandwidth_mbit=8e-6 * rate, parameters=model.parameter_count)
    row.update(step_seconds=seconds, allreduce_seconds=latency + exchange)
    return {**row, **recommend(seconds, latency, exchange, comm.size)}


def _exchanged(model: Transformer, config: Config) -> int:
    """The most gradients that a step sends. Of a table, only the rows in use travel."""
    rows, width = model.ngrams.weight.shape if model.ngrams else (0, 0)
    unused = max(0, rows - REACH * config.train.batch_tokens) if config.learns_table else rows
    return model.parameter_count - unused * width


def _median_seconds(action: Callable[[], object], device: torch.device, repeats: int) -> float:
    marks = []
    for _ in range(repeats + 1):  # the first is a warm-up
        action()
        if device.type == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())
    return statistics.median(after - before for before, after in itertools.pairwise(marks))


def _link(comm: Communicator, device: torch.device) -> tuple[float, float]:
    """Measure the allreduce latency in seconds, and the bandwidth in bytes per second."""

    def seconds(elements: int, repeats: int) -> float:
        tensor = torch.zeros(elements, device=device)
        mine = _median_seconds(lambda: comm.start_sum(tensor, "probe")(), device, repeats)
        return max(comm.gather_json(mine, "probe.time"))

    latency = seconds(1, 20)
    for elements in (1 << 18, 1 << 20, 1 << 22, 1 << 24):
        taken = seconds(elements, 2)
        if taken >= 0.2 + latency:
            break
    return latency, 4 * elements / max(taken - latency, taken / 2)


def _step_seconds(model: Transformer, config: Config, arithmetic: Arithmetic, ranks: int) -> float:
    """Estimate the uncompiled time of one rank's share of a step, from one pass over dummy sentences."""
    share = config.train.batch_tokens / ranks
    tokens = math.ceil(min(share, config.train.pass_cap or 4096))
    backprop = Backprop(model, config.train, arithmetic)
    return _median_seconds(lambda: backprop.trial(tokens), model.device, 3) * share / tokens
