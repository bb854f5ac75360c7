"""Measuring a job's network and devices, and recommending sync settings for them."""

import math
from itertools import chain
from typing import Any

from hvdlm.checkpoint.models import fill
from hvdlm.cluster.connect import Cluster
from hvdlm.config import Config
from hvdlm.model.lora import initial_adapters
from hvdlm.model.transformer import Transformer, initial_weights, place
from hvdlm.reporting.advice import recommend
from hvdlm.sync.link import measure_link, median_seconds
from hvdlm.training.arithmetic import Arithmetic, choose_arithmetic, choose_for_cpu, cpu_has_bf16
from hvdlm.training.backprop import Backprop
from hvdlm.training.memory import require_room_to_time
from hvdlm.training.weights import model_to_train


def examine(cluster: Cluster, config: Config, vocab_size: int) -> dict[str, Any]:
    comm = cluster.comm
    with comm.together():
        require_room_to_time(config, vocab_size, cluster.device)
        model = place(model_to_train(config, vocab_size), cluster.device)
        fill(model, chain(initial_weights(config.model, vocab_size, config.seed), initial_adapters(model, config.seed)))
        arithmetic = choose_arithmetic(config, cluster.device, choose_for_cpu(config.model, cpu_has_bf16(), 0))
    seconds = max(comm.gather_json(_step_seconds(model, config, arithmetic, comm.size), "step"))
    row = {"launcher": cluster.launcher, "backend": comm.backend, "world_size": comm.size}
    row.update({f"{name}s": [getattr(m, name) for m in cluster.members] for name in ("host", "device", "interface")})
    link, weights = measure_link(comm, cluster.device), model.changed_weights(config.train.batch_tokens)
    row.update(latency_ms=1000 * link.latency, bandwidth_mbit=8e-6 * link.rate, parameters=model.parameter_count)
    row.update(step_seconds=seconds, allreduce_seconds=link.seconds(weights, 32))
    return {**row, **recommend(link, weights, seconds)}


def _step_seconds(model: Transformer, config: Config, arithmetic: Arithmetic, ranks: int) -> float:
    """Estimate the uncompiled time of one rank's share of a step, from one pass over dummy sentences."""
    share = config.train.batch_tokens / ranks
    tokens = math.ceil(min(share, config.train.pass_cap or 4096))
    backprop = Backprop(model, config.train, arithmetic)
    return median_seconds(lambda: backprop.trial(tokens), model.device, 3) * share / tokens
