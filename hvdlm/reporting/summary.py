"""The summary that a run logs before its first step."""

import logging
from collections.abc import Sequence

from hvdlm.checkpoint.state import Placement
from hvdlm.config import Config, SyncConfig
from hvdlm.data.order import Order
from hvdlm.model.transformer import Transformer
from hvdlm.optim.optimizer import Scope
from hvdlm.settings import Stored, changes, lasting

log = logging.getLogger(__name__)

_ONLY_FOR = {
    "grad": ("shard_optimizer", "grad_bits"),
    "param": (
        "sync_step",
        "period_growth",
        "outer_lr",
        "outer_momentum",
        "outer_stretch",
        "compress_bits",
        "overlap_steps",
    ),
}


def describe_changes(config: Config, stored: Stored) -> None:
    for key, value in lasting(changes(config, stored)).items():
        log.info("%s changes from %s to %s", key, stored.trained[key], value)


def describe_model(config: Config, model: Transformer, precision: str, compiled: bool) -> None:
    arithmetic = f"{precision}, {'compiled' if compiled else 'not compiled'}"
    shape = f"{config.model.layers} layers of {config.model.dim}, {model.vocab_size:,} ids"
    optimizer = f"{config.optim.name} at a rate of {config.optim.lr:.3g}"
    log.info("Model: %s parameters, %s, %s, %s", f"{model.parameter_count:,}", shape, arithmetic, optimizer)


def describe_data(config: Config, order: Order, weights: Sequence[float]) -> None:
    tokens = sum(order.tokens_by_corpus)
    epochs, batch_tokens = config.train.epochs, config.train.batch_tokens
    log.info(
        f"Data: {order.size:,} sentences and {tokens:,} tokens per epoch, {tokens // order.split:,} per sub-epoch\n"
        f"Plan: {epochs} epoch(s) of {order.split} sub-epoch(s), {batch_tokens:,} tokens per "
        f"step over all ranks, about {max(1, int(epochs * tokens // batch_tokens)):,} steps"
    )
    for corpus, weight, count in zip(order.corpora, weights, order.tokens_by_corpus, strict=True):
        if len(order.corpora) > 1:
            log.info("  %s: weight %g, %.1f%% of the tokens", corpus.path, weight, 100 * count / tokens)
        if long := corpus.count_longer(config.model.max_len):
            log.info("  %s: %d sentence(s) beyond model.max_len are trained in windows", corpus.path, long)


def describe_sync(config: SyncConfig, ranks: int, scope: Scope) -> None:
    if ranks == 1:
        return
    if config.reduce_type == "grad":
        state = "sharded" if scope.placement is Placement.SHARDED else "whole on each rank"
        log.info("Sync: gradients every step, in %d bits; the optimizer is %s", config.grad_bits, state)
    else:
        late = f", arriving {min(config.overlap_steps, config.sync_step)} step(s) late" if config.overlap_steps else ""
        bits = config.compress_bits or 32
        log.info("Sync: parameter averages every %d steps at most, in %d bits%s", config.sync_step, bits, late)
    other = "param" if config.reduce_type == "grad" else "grad"
    asked = {key: getattr(config, key) for key in _ONLY_FOR[other]}
    changed = [key for key, value in asked.items() if value != getattr(SyncConfig(), key) and value is not False]
    if changed:
        names = ", ".join(f"sync.{key}" for key in changed)
        log.warning(
            "sync.reduce_type=%s ignores %s; set sync.reduce_type=%s to use that", config.reduce_type, names, other
        )
