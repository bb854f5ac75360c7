"""What a run says of itself before its first step."""

import logging

from hvdlm.config import SyncConfig
from hvdlm.training.job import Job

log = logging.getLogger(__name__)


def summarize(job: Job) -> None:
    config, order = job.config, job.feed.order
    tokens, dtype = sum(order.tokens_by_corpus), str(job.feed.backprop.dtype).removeprefix("torch.")
    log.info(
        f"Model: {job.model.parameter_count:,} parameters, {config.model.layers} layers of {config.model.dim}, "
        f"{job.model.vocab_size:,} ids, {dtype}, {config.optim.name}\n"
        f"Data: {order.size:,} sentences and {tokens:,} tokens an epoch, {tokens // order.split:,} tokens a sub-epoch\n"
        f"Plan: {config.train.epochs} epoch(s) of {order.split} sub-epoch(s), {config.train.batch_tokens:,} tokens a "
        f"step over all ranks, about {max(1, config.train.epochs * tokens // config.train.batch_tokens):,} steps"
    )
    averaging = ("sync_step", "period_growth", "outer_lr", "outer_momentum", "compress_bits")
    changed = [f"sync.{key}" for key in averaging if getattr(config.sync, key) != getattr(SyncConfig(), key)]
    if changed and config.sync.reduce_type == "grad" and job.comm.size > 1:
        log.warning("sync.reduce_type=grad ignores %s; set sync.reduce_type=param to average", ", ".join(changed))
    for corpus, weight, count in zip(order.corpora, job.corpora.weights, order.tokens_by_corpus, strict=True):
        if len(order.corpora) > 1:
            log.info("  %s: weight %g, %.1f%% of the tokens", corpus.path, weight, 100 * count / tokens)
        if long := corpus.count_longer(config.model.max_len):
            log.info("  %s: %d sentence(s) beyond model.max_len are trained in windows", corpus.path, long)
