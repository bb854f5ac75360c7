"""`train.budget_minutes`. The run follows the clock, so that a finished model exists when the time is up.

Now and then, at a step that all ranks know, each tells the others its times in one small gather. All take the worst of
them, and so bend the course of `sizing/course.py` alike. No average of the parameters is forced for that.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import median_low

from hvdlm.cluster.communicator import Communicator
from hvdlm.common.counts import Position
from hvdlm.config import overrides
from hvdlm.config.schema import Config, flatten
from hvdlm.config.sizing.course import Costs, Course, stated_epochs
from hvdlm.config.sizing.defaults import average_for, regularisation
from hvdlm.config.sizing.planner import Planner
from hvdlm.config.sizing.rules import ENDINGS
from hvdlm.config.sizing.shapes import Shape
from hvdlm.data.order import Step
from hvdlm.reporting.progress import duration
from hvdlm.runs.run_state import RunState
from hvdlm.training.corpora import Corpora
from hvdlm.training.stopping import Watch

log = logging.getLogger(__name__)

#: A time is the median of at least so many, since one stall must not use up the schedule.
_FEWEST_TIMES = 3
#: The time between two reviews is at most this share of the budget, and this share of what is left.
_OF_THE_BUDGET, _OF_WHAT_IS_LEFT = 0.01, 0.125
#: Until a pause has been timed: what a token costs in an evaluation, beside one in a step with the whole softmax.
_EVALUATING = 0.4
_SECONDS_TO_EXIT = 1.5
#: A smaller change of the weight decay does not matter, and a CUDA graph would have to be recorded again.
_NOTABLE = 0.1


class Clock:
    """All ranks make one and call its methods. `config` is the run's, with the length that it has by now."""

    def __init__(
        self, config: Config, state: RunState, corpora: Corpora, comm: Communicator, watch: Watch, started: float
    ) -> None:
        """A new run gets its course here. `started` is the Unix time at which this job began."""
        self.config = config
        self._state = state
        self._comm = comm
        self._corpus = corpora.size
        self._started = started
        self._watch = watch
        self._budget = 60 * (config.train.budget_minutes or 0)
        self._steps_per_epoch = corpora.size.tokens / config.train.batch_tokens
        dev_tokens = sum(len(corpus.tokens) for corpus in corpora.dev)
        shape, vocab_size = Shape.of(config.model), corpora.vocab_size
        in_a_step = shape.multiplied(config.model, config.train.softmax_ids(vocab_size))
        evaluating = _EVALUATING * shape.multiplied(config.model, vocab_size) / in_a_step
        #: The times of the latest pauses in steps, so that they follow the machine's speed.
        self._pauses = deque([evaluating * dev_tokens / config.train.batch_tokens], maxlen=_FEWEST_TIMES)
        #: The steps and the seconds between the latest reviews, newest first.
        self._laps: deque[tuple[int, float]] = deque(maxlen=20)
        self._step_seconds = 0.0
        #: Of a step before the latest `restart`, until the pauses have been converted to the new steps.
        self._seconds_before = 0.0
        self._lap_began: tuple[int, float] | None = None
        self._next_review = 0
        if not state.course:
            state.course = Course(Planner(config, state.asked, corpora.size).most_epochs(config.train.batch_tokens))
            self._bend(0, 0.0, math.ceil(config.train.epochs * self._steps_per_epoch))

    @property
    def _course(self) -> Course:
        assert self._state.course
        return self._state.course

    @property
    def budget_left(self) -> float:
        return self._budget - self._course.spent(self._started, time.time())

    @property
    def done(self) -> float:
        """The share of the schedule, roughly."""
        return self._course.legs[-1].done

    @property
    def may_average(self) -> bool:
        """Whether the run would need a moving average if it became as long as it can."""
        tokens = self._course.most_epochs * self._corpus.tokens
        return bool(average_for(self.config, self._state.asked, self._corpus, tokens))

    def describe(self) -> None:
        left, budget = max(0.0, self.budget_left), duration(self._budget)
        if self._state.step:
            log.info("Of the budget of %s, %s are left", budget, duration(left))
        if self._watch.ends_before(left, self._budget):
            log.info(
                "This job ends too soon for the budget of %s, which will span several jobs that add up to it", budget
            )

    def seconds_to_go(self, done: float) -> float:
        """For reports. It is less than the budget has left if the text will be used up before that."""
        leg = self._course.legs[-1]
        steps_of_text = (leg.last_epoch - leg.epochs) * self._steps_per_epoch
        if self._step_seconds and steps_of_text < leg.last_step - leg.step:
            return steps_of_text * self._step_seconds * (1 - done) / (1 - leg.done)
        return max(0.0, self.budget_left)

    def paced(self, number: int, step: Step) -> Step:
        """The step with its place in the schedule. The run's last one ends its sub-epoch."""
        leg, (began, epochs) = self._course.leg_of(number), step.epochs
        done = leg.done_after(number, epochs)
        progress = (leg.done_after(number - 1, began) + done) / 2
        sub_epochs = self._state.position.sub_epoch + 1
        if done == 1:
            self._set_epochs(epochs, sub_epochs, most_sub_epochs=sub_epochs)
            step = step.as_last(Position(sub_epochs))
        elif step.ends_sub_epoch:  # the run must not look finished
            self._set_epochs(self.config.train.epochs, sub_epochs + 1)
        return replace(step, progress=progress, done=done)

    def restart(self) -> None:
        """The steps so far say nothing of the speed to come. A course that rests on them is reviewed after one step."""
        self._watch.restart()
        self._laps.clear()
        self._seconds_before = self._step_seconds
        self._lap_began = (self._state.step, time.monotonic()) if self._step_seconds else None
        self._next_review = 0

    def after_step(self, number: int, step: Step) -> None:
        """A job's first step is not timed, since it is slow. Its next few are a lap each."""
        if number < self._next_review or step.done == 1:
            return
        now = time.monotonic()
        if self._lap_began:
            self._laps.appendleft((number - self._lap_began[0], now - self._lap_began[1]))
        self._lap_began = number, now
        if len(self._laps) >= _FEWEST_TIMES or self._step_seconds:
            self._review(number, step.epochs[1])

    @contextmanager
    def pausing(self, evaluates: bool) -> Iterator[None]:
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
        if self._lap_began:
            self._lap_began = self._lap_began[0], self._lap_began[1] + seconds
        if evaluates and self._step_seconds:
            self._pauses.append(seconds / self._step_seconds)
        self._next_review = min(self._next_review, self._state.step + 1)

    def count_time(self) -> None:
        """Before a checkpoint, so that a later job knows what is left."""
        self._state.course = self._course.counted(self._started, time.time())

    def _review(self, number: int, epochs: float) -> None:
        left = self._watch.time_to_finish_in(self.budget_left, self._budget)
        step_seconds = self._recent_step_seconds(left)
        if before := self._seconds_before:
            self._pauses = deque((steps * before / step_seconds for steps in self._pauses), _FEWEST_TIMES)
            self._seconds_before = 0.0
        mine = [left, step_seconds, median_low(self._pauses), self._watch.save_seconds]
        lefts, steps, pauses, saves = zip(*self._comm.gather_json(mine, "clock"), strict=True)
        left, self._step_seconds = min(lefts), max(steps)

        pause = max(pauses) * self._step_seconds
        evaluations = len(ENDINGS) if self.config.optim.average else 1
        costs = Costs(self._step_seconds, pause, evaluations * pause + max(saves) + _SECONDS_TO_EXIT)
        split = self.config.data.epoch_split
        self._bend(number, epochs, costs.steps_within(left, self._steps_per_epoch / split, epochs * split % 1))
        self._follow_length()
        self.count_time()

        lap = min(_OF_THE_BUDGET * self._budget, _OF_WHAT_IS_LEFT * (left - costs.ending))
        self._next_review = number + max(1, int(lap / self._step_seconds))

    def _recent_step_seconds(self, left: float) -> float:
        """The nearer the end, the less of the past says how fast the rest will go."""
        step_times, covered = [], 0.0
        for steps, seconds in self._laps:
            step_times.append(seconds / steps)
            covered += seconds
            if covered >= left / 8 and len(step_times) >= _FEWEST_TIMES:
                break
        return median_low(step_times)

    def _bend(self, number: int, epochs: float, steps_left: int) -> None:
        whole_epochs = self.config.learns_table
        self._state.course = self._course.bent(number, epochs, steps_left, self._steps_per_epoch, whole_epochs)

    def _follow_length(self) -> None:
        """The epochs that the newest leg will reach, and the regularisation for so many."""
        leg = self._course.legs[-1]
        epochs = min(leg.last_epoch, leg.epochs + (leg.last_step - leg.step) / self._steps_per_epoch)
        self._set_epochs(epochs, self._state.position.sub_epoch + 1)
        optim, wanted = self.config.optim, regularisation(self.config, self._state.asked, self._corpus)
        decay, average = optim.weight_decay or 0, optim.average or 0
        decay_is_near = math.isclose(wanted["optim.weight_decay"], decay, rel_tol=_NOTABLE)
        if not (decay_is_near and math.isclose(wanted["optim.average"] or 0, average, rel_tol=2 * _NOTABLE)):
            self.config = overrides.build({**flatten(self.config), **wanted})

    def _set_epochs(self, epochs: float, fewest_sub_epochs: int, most_sub_epochs: int | None = None) -> None:
        epochs = stated_epochs(epochs, self.config.data.epoch_split, fewest_sub_epochs, most_sub_epochs)
        self.config = overrides.build({**flatten(self.config), "train.epochs": epochs})
