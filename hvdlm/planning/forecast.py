"""Estimating a run's time, memory and disk space from a few real steps on this device."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from hvdlm import overrides
from hvdlm.cluster.connect import connect
from hvdlm.config import Config, flatten
from hvdlm.counts import Position
from hvdlm.data.order import Order
from hvdlm.errors import UserError
from hvdlm.optim.schedule import learning_rate
from hvdlm.reporting.meter import peak_memory
from hvdlm.reporting.progress import duration
from hvdlm.runs.catalog import Origin
from hvdlm.training.corpora import open_corpora
from hvdlm.training.job import OwnCode
from hvdlm.training.start import build_trainer, with_corpora
from hvdlm.training.trainer import Trainer

_COUNTED = 5000  # steps; beyond them the rest is extrapolated
_WARM_UP, _FEWEST, _MOST, _ENOUGH_SECONDS = 2, 3, 50, 5.0


def forecast(whole: Config, ranks: int, vocab_size: int | None) -> dict[str, Any]:
    """Estimate the `whole` run. With a `vocab_size`, the built-in corpus stands in for one with that vocabulary."""
    alone = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "")}  # with no launcher's variables
    OwnCode().require_for(whole)
    with tempfile.TemporaryDirectory(prefix="hvdlm-") as scratch, connect(alone) as cluster:
        one_rank = {"run_dir": scratch, "train.batch_tokens": math.ceil(whole.train.batch_tokens / ranks)}
        config = overrides.build({**flatten(whole), **one_rank})
        corpora = open_corpora(config, cluster.comm, Path(scratch))
        corpora = replace(corpora, vocab_size=vocab_size or corpora.vocab_size)
        if corpora.vocab_size < corpora.tokenizer.ids.size:
            raise UserError(f"--vocab-size {vocab_size} is too small for the built-in corpus; give data.train")
        origin = with_corpora(Origin(), config, corpora, cluster.comm)
        trainer = build_trainer(config, origin, corpora, cluster, OwnCode(), None, set)
        parameters = trainer.backprop.model.parameter_count
        steps, tokens = _size(trainer.feed.order, whole.train.batch_tokens)
        timed = list(_timed_steps(trainer))
        checkpoint = 4 * parameters + sum(entry.tensor.nbytes for entry in trainer.checkpointer.tensors.entries)
        saving = checkpoint if cluster.device.type == "cpu" else 0  # its copy is in the host's memory
        memory = peak_memory(cluster.device) + saving
    seconds = tokens / ranks * statistics.median(timed[_WARM_UP:] or timed)
    measured = f"{len(timed)} steps of {config.train.batch_tokens:,} tokens on {cluster.device_names[0]}"
    if cluster.device.type == "cpu":
        measured += f", with {cluster.threads[0]} thread(s)"
    assumed = "the same speed throughout; evaluation and saving are not included"
    if ranks > 1:
        assumed += f"; {ranks} such devices, a whole optimizer on each, and no wait for the link (see hvdlm-doctor)"
    return {
        "parameters": parameters,
        "ranks": ranks,
        "steps": steps,
        "tokens": tokens,
        "memory_bytes": memory,
        "seconds": seconds,
        "duration": duration(seconds),
        "disk_bytes": checkpoint * _most_checkpoints(config),
        "measured": measured,
        "assumed": assumed,
    }


def _size(order: Order, batch_tokens: int) -> tuple[int, int]:
    """The number of steps and of tokens in the run."""
    steps = tokens = 0
    for step in islice(order.steps(Position(), batch_tokens), _COUNTED):
        steps += 1
        tokens += step.tokens
    return round(steps / step.done), round(tokens / step.done)


def _timed_steps(trainer: Trainer) -> Iterator[float]:
    """Train a few steps, and yield the seconds per token of each."""
    start = last = time.perf_counter()
    for count, work in enumerate(islice(trainer.feed.work(trainer.backprop), _MOST), 1):
        trainer.step(work, learning_rate(trainer.config.optim, work.step.progress, 1))
        if trainer.backprop.model.device.type == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        yield (now - last) / work.step.tokens
        last = now
        if count >= _WARM_UP + _FEWEST and now - start > _ENOUGH_SECONDS:
            return


def _most_checkpoints(config: Config) -> int:
    """The most checkpoints on disk at one time, including the one being written."""
    best = config.checkpoint.keep_best if config.data.dev else 0
    return config.checkpoint.keep_last + best + (config.optim.schedule == "wsd") + 1
