"""The shape, the batch and a first guess of the epochs for `train.budget_minutes`.

This file times the candidates, and `config/sizing/planner.py` finds the best plan for those times.
"""

import time
from dataclasses import replace

from hvdlm.assembly.footprint import Weights, footprint
from hvdlm.assembly.memory import USEFUL_PASS
from hvdlm.cluster.communicator import shared
from hvdlm.common.errors import UserError
from hvdlm.config.layering import Resolved
from hvdlm.config.overrides import Settings
from hvdlm.config.schema import Config
from hvdlm.config.sizing.defaults import sampled_softmax
from hvdlm.config.sizing.planner import Plan, Planner, Speed
from hvdlm.config.sizing.rules import MOST_WEIGHTS_PER_TOKEN
from hvdlm.config.sizing.shapes import SHAPE_KEYS, Shape, shapes
from hvdlm.config.sizing.syncing import Exchange, choose_exchange
from hvdlm.planning.hardware import Hardware
from hvdlm.planning.timing import ENOUGH_TOKENS
from hvdlm.reporting.progress import duration
from hvdlm.training.corpora import require_same_on_all

_PLANNED_KEYS = (*SHAPE_KEYS, "train.epochs", "train.batch_tokens")
_MOST_TIMINGS = 3
#: All timings together may take a share of the budget, but no more than a few seconds.
_SHARE_FOR_TIMING, _MOST_FOR_TIMING = 0.04, 9
#: One timing may take this share of what is left for them.
_FOR_ONE_TIMING = 0.6
#: Compiling would take too much of a shorter budget.
_SECONDS_TO_COMPILE_IN = 150
_SECONDS_OF_COMPILING = {"cpu": 25, "cuda": 60}
_SECONDS_TO_END = 2
#: Given epochs cannot be cut short later, so they leave this share of the budget for a slow moment.
_RESERVE = 0.1
#: A run that cannot be any shorter may exceed its budget by this factor.
_TOLERANCE = 1.15
#: Before any timing, a run may turn out so many times faster than was estimated.
_MOST_SURPRISE = 4


def for_short_budget(config: Config) -> Settings:
    """What follows from the budget alone."""
    return {"train.compile": False} if 60 * (config.train.budget_minutes or 0) < _SECONDS_TO_COMPILE_IN else {}


class Budget:
    """All ranks make one and call `choose`, and get the same answer."""

    def __init__(self, resolved: Resolved, hardware: Hardware, started: float) -> None:
        """`resolved` is what the settings give for the corpus, before any timing. `started` is a Unix time."""
        self._config = resolved.config
        self._asked = resolved.asked
        self._hardware = hardware
        self._comm = hardware.comm
        self._corpus = hardware.text.train
        self._started = started
        self._planner = Planner(resolved.config, resolved.pinned, self._corpus)
        self._seconds = 60 * (resolved.config.train.budget_minutes or 0)
        gives = {f"whether it gives {key}": key in resolved.pinned for key in (*_PLANNED_KEYS, "optim.average")}
        require_same_on_all(gives, self._comm)

    def choose(self) -> tuple[Settings, float]:
        """The settings, and the expected seconds of the whole command.

        The best shape by the estimates is timed, which corrects the estimates, until the best one has been timed.
        """
        candidates = self._candidates()
        plan, speed = self._best(candidates, self._config.train.batch_tokens)
        self._require_in_time(plan, speed.scaled(1 / _MOST_SURPRISE))

        deadline = self._elapsed() + min(_SHARE_FOR_TIMING * self._seconds, _MOST_FOR_TIMING)
        for _ in range(_MOST_TIMINGS):
            batch = max(plan.batch_tokens, ENOUGH_TOKENS * self._hardware.ranks)
            allowed = _FOR_ONE_TIMING * (deadline - self._elapsed())
            was_timed = self._hardware.measure(self._config_of(plan.shape, batch), allowed)
            plan, speed = self._best(candidates, plan.batch_tokens)
            if not was_timed:
                break
        return plan.settings, self._require_in_time(plan, speed)

    def _candidates(self) -> list[Shape]:
        """From small to large. A chosen shape leaves half of the memory for larger passes."""
        model, corpus, hardware = self._config.model, self._corpus, self._hardware
        room = (hardware.memory - hardware.beside_the_model) / 2

        def is_sensible(shape: Shape) -> bool:
            config = self._config_of(shape, USEFUL_PASS)
            needs = footprint(config, corpus.vocab_size, hardware.ranks, False, hardware.dtype, hardware.device)
            has_text = shape.weights(model) <= MOST_WEIGHTS_PER_TOKEN * corpus.distinct
            return has_text and needs.with_pass(USEFUL_PASS) <= room

        smallest, *larger = shapes(model, self._planner.given)
        return [smallest, *filter(is_sensible, larger)]

    def _best(self, candidates: list[Shape], batch: int) -> tuple[Plan, Speed]:
        """If nothing fits the time, it is the shortest run of the smallest shape."""
        speeds = {shape: self._speed(self._config_of(shape, batch)) for shape in candidates}
        reserve = _RESERVE * self._seconds if "train.epochs" in self._planner.given else 0
        room = self._seconds - reserve - self._beside_training()
        plan = self._planner.best(speeds, room) or self._planner.shortest(candidates[0])
        return plan, speeds[plan.shape]

    def _config_of(self, shape: Shape, batch: int) -> Config:
        model = self._config.model.model_copy(update=vars(shape))
        ids = sampled_softmax(self._config, self._planner.given, shape, self._corpus)
        train = self._config.train.model_copy(update={"batch_tokens": batch, "sampled_softmax": ids})
        return self._config.model_copy(update={"model": model, "train": train})

    def _speed(self, config: Config) -> Speed:
        """With the waits for the link."""
        speed, link, sync = self._hardware.speed(config), self._hardware.link, config.sync
        step = speed.step_seconds(config.train.batch_tokens)
        weights = Weights.of(config, self._corpus.vocab_size).changed(config.train.batch_tokens)
        if not sync.is_local_sgd:
            exchange = Exchange(0, sync.grad_bits)
        elif sync.sync_step == "auto":
            exchange = choose_exchange(link, weights, step, self._asked)
        else:
            exchange = Exchange(sync.sync_step, sync.compress_bits or 32, sync.overlap_steps)
        return replace(speed, per_step=speed.per_step + exchange.waiting(link, weights, step))

    def _elapsed(self) -> float:
        return max(self._comm.gather_json(time.time() - self._started, "elapsed"))

    def _beside_training(self) -> float:
        """The seconds so far, and those for compiling and for ending."""
        compiling = _SECONDS_OF_COMPILING[self._hardware.device.type] if self._hardware.compiles else 0
        return self._elapsed() + min(compiling, self._seconds / 3) + _SECONDS_TO_END

    def _require_in_time(self, plan: Plan, speed: Speed) -> float:
        """Returns the seconds of the whole command."""
        seconds = self._beside_training() + self._planner.seconds(plan, speed)
        if seconds <= _TOLERANCE * self._seconds:
            return seconds
        limiting = [key for key in _PLANNED_KEYS if key in self._planner.given]
        if self._config.init_from:
            limiting = [key for key in limiting if key not in SHAPE_KEYS]
        work = f"{plan.epochs:g} epoch(s)" if "train.epochs" in limiting else "even a few steps"
        remedy = f"raise it, or leave out {', '.join(limiting)}" if limiting else "raise it well above that"
        budget = f"train.budget_minutes={self._config.train.budget_minutes:g}"
        cause = f"{work} of {plan.shape} would take at least {duration(seconds)} on these ranks"
        raise shared(UserError(f"{budget} is too short: {cause}; {remedy}"))
