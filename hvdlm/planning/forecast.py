"""`hvdlm-info --plan`: a run's settings, time, memory and disk space, on this device or on cards that are not here."""

import logging
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from hvdlm.assembly.footprint import Footprint, Weights, footprint
from hvdlm.assembly.initialization import model_to_train
from hvdlm.assembly.memory import largest_pass, usual_pass, vocabulary_remedy, wants_sharding
from hvdlm.assembly.own_code import OwnCode
from hvdlm.cluster.connect import connect
from hvdlm.common.errors import UserError
from hvdlm.config.layering import Inputs
from hvdlm.config.overrides import Settings, as_typed
from hvdlm.config.schema import Config, flatten
from hvdlm.config.sizing.defaults import BATCHES
from hvdlm.config.sizing.planner import Speed
from hvdlm.config.sizing.shapes import SHAPE_KEYS
from hvdlm.model.transformer import require_block
from hvdlm.planning.budget import Budget, for_short_budget
from hvdlm.planning.choosing import choose_without_training
from hvdlm.planning.hardware import AbsentCards, Hardware
from hvdlm.planning.text import DescribedText, describe_text
from hvdlm.planning.timing import Timer, Workload
from hvdlm.reporting import summary
from hvdlm.reporting.cards import Card
from hvdlm.reporting.progress import duration
from hvdlm.runs.stored import stored_to_describe

log = logging.getLogger(__name__)


Row = dict[str, Any]

_SECONDS_FOR_TIMING = 12
#: Cards idle if the tokens take under the first share of a step, and are busy from the second on.
_IDLE, _BUSY = 0.5, 0.8
_SIZES = (*SHAPE_KEYS, "train.batch_tokens", "train.epochs")
_SHOWN = (*_SIZES, "data.epoch_split", "optim.lr", "optim.weight_decay", "optim.average")


@dataclass(frozen=True)
class Question:
    given: Settings
    ranks: int
    #: What the user states of a corpus that is not here.
    vocab_size: int | None
    tokens: int | None

    def inputs_and_text(self) -> tuple[Inputs, DescribedText]:
        inputs = Inputs(self.given, stored_to_describe(self.given))
        config = inputs.resolve().config
        require_block(config.model)
        return inputs, describe_text(config, self.vocab_size, self.tokens)


def plan_here(question: Question) -> Row:
    """Choose the settings as a start would, and time them on this device."""
    started, ranks = time.time(), question.ranks
    inputs, text = question.inputs_and_text()
    OwnCode().require_for(inputs.resolve().config)
    with connect({"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "")}) as cluster:  # no launcher's variables
        choice = choose_without_training(inputs, Workload(cluster, text.text, OwnCode(), ranks), started)
        if not choice.timer.timings:
            choice.timer.measure(choice.config, _SECONDS_FOR_TIMING)
        row = _forecast(inputs, choice.config, choice.seconds, choice.timer, text)
    assumptions = ["the same speed throughout"]
    if ranks > 1:
        assumptions.append(f"{ranks} such devices, and no wait for the link (see hvdlm-doctor)")
    return {**row, "measured": _measured(choice.timer), "assumed": "; ".join(assumptions + text.assumptions)}


def plan_on_cards(question: Question, card: Card) -> Row:
    """Nothing is timed."""
    ranks, (inputs, text) = question.ranks, question.inputs_and_text()
    corpus, seconds = text.text.train, None
    resolved = inputs.resolve(corpus)
    has_budget = resolved.config.train.budget_minutes and not inputs.stored.trained
    config = inputs.resolve(corpus, for_short_budget(resolved.config) if has_budget else {}).config
    cards = AbsentCards(config, text.text, card, ranks)
    if has_budget:
        sizes, seconds = Budget(resolved, cards, time.time()).choose()
        resolved = inputs.resolve(corpus, sizes)
        config = resolved.config
    if not inputs.stored.trained:
        summary.describe_choice(resolved, corpus, seconds)

    row = _forecast(inputs, config, seconds, cards, text)
    batch = config.train.batch_tokens
    per_token = model_to_train(config, corpus.vocab_size).flops_per_token(config.train.softmax_ids(corpus.vocab_size))
    flops = batch * per_token / cards.speed(config).step_seconds(batch)
    mfu = flops / (ranks * cards.peak_teraflops * 1e12)
    assumptions = [
        f"{ranks} x {card.name} with {card.gigabytes:g} GB, at {100 * mfu:.2g}% of the published peak of "
        f"{cards.peak_teraflops:,g} TFLOP/s",
        *(["a fast link"] if ranks > 1 else []),
    ]
    return {**row, "gpu": card.name, "mfu": mfu, "measured": None, "assumed": "; ".join(assumptions + text.assumptions)}


def _forecast(inputs: Inputs, config: Config, seconds: float | None, hardware: Hardware, text: DescribedText) -> Row:
    """`seconds` are those of a budget's choice."""
    values, vocab_size = flatten(config), text.text.train.vocab_size
    weights, speed = Weights.of(config, vocab_size), hardware.speed(config)
    steps, tokens = text.steps_and_tokens(config)
    seconds = seconds or steps * speed.step_seconds(tokens / steps) + config.sub_epochs * speed.per_sub_epoch
    fitting = Fitting(inputs, {key: values[key] for key in _SIZES}, hardware, hardware.ranks)
    fit = fitting.fit()
    base = weights.frozen_bytes if config.lora.rank else 0
    advice = None
    if hardware.device.type == "cuda":
        advice = _against_idling(config, speed, hardware.ranks, bool(inputs.given.get("train.batch_tokens")))
    if advice:
        log.warning("%s", advice)
    return {
        "parameters": weights.count,
        "trained_parameters": weights.trained,
        "vocab_size": vocab_size,
        **{key.partition(".")[2]: value for key, value in values.items() if key in _SHOWN},
        "ranks": hardware.ranks,
        "steps": steps,
        "tokens": tokens,
        "seconds": seconds,
        "hours": seconds / 3600,
        "duration": duration(seconds),
        "shard_optimizer": fit.needs.shards_optimizer,
        "shard_weights": fit.shards_weights,
        "micro_batch_tokens": fit.tokens,
        "memory_bytes": fit.needs.with_pass(fit.tokens) + hardware.beside_the_model,
        "fits": fit.fits,
        "would_fit": None if fit.fits else "; or ".join(fitting.remedies(fit)) or "a smaller model",
        "disk_bytes": base + fit.needs.checkpoint * _most_checkpoints(config),
        "advice": advice,
    }


def _against_idling(config: Config, speed: Speed, ranks: int, batch_is_given: bool) -> str | None:
    """A chosen batch suits the text, so a larger one would cost perplexity."""

    def busy(batch: int) -> float:
        return batch * speed.per_token / speed.step_seconds(batch)

    batch = config.train.batch_tokens
    if busy(batch) >= _IDLE:
        return None
    larger = next((size for size in BATCHES if busy(size) >= _BUSY), BATCHES[-1])
    cards, remedy = ("the cards", "take fewer cards") if ranks > 1 else ("the card", "take a smaller card")
    if batch_is_given:
        remedy = f"raise train.batch_tokens towards {larger}, or {remedy}"
    return (
        f"{cards} would idle for {1 - busy(batch):.0%} of the time, with only {math.ceil(batch / ranks):,} tokens per "
        f"card in a step; {remedy}"
    )


def _measured(timer: Timer) -> str:
    cluster = timer.workload.cluster
    what = [
        f"steps of {each.stand_in.tokens:,} tokens of {each.stand_in.shape} with {each.stand_in.vocab_size:,} ids"
        for each in timer.timings
    ]
    threads = f", with {cluster.threads[0]} thread(s)" if cluster.device.type == "cpu" else ""
    return f"{', and '.join(what) or 'only a matrix product'} on {cluster.device_names[0]}{threads}"


def _most_checkpoints(config: Config) -> int:
    """The most checkpoints on disk at one time, including the one being written."""
    best = config.checkpoint.keep_best if config.data.dev else 0
    return config.checkpoint.keep_last + best + (config.optim.schedule == "wsd") + 1


_MOST_RANKS = 256
#: Settings that save memory, with the least harmful first.
_SAVINGS: list[Settings] = [
    {"train.micro_batch_tokens": "auto"},
    {"sync.shard_optimizer": "auto", "sync.shard_weights": "auto"},
    {"sync.shard_optimizer": True},
    {"train.activation_checkpointing": True},
    {"optim.average": None},
    {"sync.reduce_type": "grad", "sync.grad_bits": 32},
    {"lora.rank": 16},
    {"lora.rank": 16, "train.activation_checkpointing": True},
    {"lora.rank": 16, "lora.base_dtype": "bf16", "train.activation_checkpointing": True},
]


@dataclass(frozen=True)
class Fit:
    fits: bool
    shards_weights: bool
    #: The largest pass that fits, or else the smallest that would do.
    tokens: int
    needs: Footprint


@dataclass(frozen=True)
class Fitting:
    """Whether a run fits the memory of its ranks, and what would make it fit. Nothing is tried."""

    inputs: Inputs
    #: What a budget has chosen.
    timed: Settings
    hardware: Hardware
    ranks: int

    @property
    def _config(self) -> Config:
        return self.inputs.resolve(self.hardware.text.train, self.timed).config

    def fit(self) -> Fit:
        config, hardware, ranks = self._config, self.hardware, self.ranks
        vocab_size, dtype, device = hardware.text.train.vocab_size, hardware.dtype, hardware.device
        room = hardware.memory - hardware.beside_the_model
        sharded = wants_sharding(config, vocab_size, ranks, dtype, device, room)
        needs = footprint(config, vocab_size, ranks, sharded, dtype, device)
        tokens = usual_pass(config, ranks, device)
        if config.train.micro_batch_tokens == "auto" or (device.type == "cuda" and not config.train.pass_cap):
            tokens, fits = largest_pass(needs, tokens, room, device)
        else:
            fits = needs.with_pass(tokens) <= room
        return Fit(fits, sharded, tokens, needs)

    def remedies(self, fit: Fit) -> Iterator[str]:
        """For a run that does not `fit`. Each is enough by itself."""
        if remedy := vocabulary_remedy(self._config, self.hardware.text.train.vocab_size, fit.needs, fit.tokens):
            yield f"a smaller vocabulary: {remedy}"
        given, found = self.inputs.given, list[Settings]()
        for saving in _SAVINGS:
            if "lora.rank" in saving and given.get("lora.rank"):
                saving = {key: value for key, value in saving.items() if key != "lora.rank"}
            elif "lora.rank" in saving and not self.inputs.stored.init:
                continue
            is_needless = any(enough.keys() <= saving.keys() or saving.keys() < enough.keys() for enough in found)
            if not is_needless and replace(self, inputs=replace(self.inputs, given={**given, **saving}))._fits():
                found.append(saving)
                yield " ".join(f"{key}={as_typed(value)}" for key, value in saving.items())
        ranks = 2 * self.ranks
        while ranks <= _MOST_RANKS and not replace(self, ranks=ranks)._fits():
            ranks *= 2
        if ranks <= _MOST_RANKS:
            yield f"{ranks} ranks"

    def _fits(self) -> bool:
        try:
            return self.fit().fits
        except UserError:  # these settings do not go together, or would make it another run
            return False
