"""The training loop. Every rank runs it, and every branch in it depends only on what all ranks know.

step.py has what a step computes. All that happens between steps is a hook, from hooks.py or evaluation.py.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from itertools import islice

import torch

from hvdlm.cluster.communicator import Communicator
from hvdlm.common.console import activity
from hvdlm.config.schema import Config
from hvdlm.data.batches import prefetch
from hvdlm.data.order import derive
from hvdlm.optim.ema import EMA
from hvdlm.optim.optimizer import Optimizer
from hvdlm.optim.schedule import learning_rate
from hvdlm.reporting.meter import Meter, forget_trials
from hvdlm.reporting.progress import Report, StepDone
from hvdlm.runs.run_state import RunState
from hvdlm.sync.base import Sync
from hvdlm.sync.ngram_table import table_rate
from hvdlm.sync.stats import StepStats
from hvdlm.training.backprop import Backprop
from hvdlm.training.checkpointer import Checkpointer
from hvdlm.training.compiled_update import compile_update
from hvdlm.training.cuda_graph import with_cuda_graphs
from hvdlm.training.loader import LocalBatch, StepLoader
from hvdlm.training.step import TrainStep
from hvdlm.training.stopping import Ending, ending_of


@dataclass(frozen=True)
class Pause:
    """A moment between two steps at which all ranks have the same weights, so that they can evaluate, save or stop."""

    #: Of the latest steps, with the ranks' requests.
    stats: StepStats
    ends_sub_epoch: bool


class Hook:
    """Periodic work. Override the events that you need. All ranks have the same hooks, and call them in one order."""

    def before_training(self, trainer: "Trainer") -> None:
        pass

    def after_change_of_speed(self, trainer: "Trainer") -> None:
        """The steps so far say nothing of the time that the next will take."""

    def before_step(self, trainer: "Trainer", batch: LocalBatch) -> LocalBatch:
        return batch

    def wants_pause(self, trainer: "Trainer", batch: LocalBatch) -> bool:
        """It is asked once after each step."""
        return False

    def after_step(self, trainer: "Trainer", batch: LocalBatch, event: StepDone) -> None:
        pass

    def around_pause(self, pause: Pause) -> AbstractContextManager[None]:
        return nullcontext()

    def at_pause(self, trainer: "Trainer", pause: Pause) -> None:
        pass


@dataclass
class Trainer:
    """`build_trainer` makes its parts."""

    config: Config
    state: RunState
    comm: Communicator
    loader: StepLoader
    backprop: Backprop
    optimizer: Optimizer
    sync: Sync
    average: EMA
    checkpointer: Checkpointer
    meter: Meter
    hooks: Sequence[Hook]
    #: Only ranks that keep the run on their disk have any.
    reports: list[Report] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.train_step = self._eager_step = TrainStep(self.backprop, self.optimizer, self.sync)
        self.is_sped_up = False

    def run(self, save_first: bool = False) -> Ending:
        """Train until the run is finished or stopped."""
        self.meter.restart()
        for hook in self.hooks:
            hook.before_training(self)
        if (save_first or self.state.needs_evaluation) and (ending := self._pause(StepStats())):
            return ending
        if not self.is_sped_up:  # compiling may take minutes, and a budget's first sign of life should not
            if ending := self._train(steps=1):
                return ending
            self.speed_up()
        return self._train() or Ending.FINISHED

    def _train(self, steps: int | None = None) -> Ending | None:
        """To the end of the run, or of its first `steps`."""
        state = self.state
        with closing(prefetch(islice(self.loader.batches(self.backprop), steps))) as batches:
            for batch in self.meter.timed(batches):
                for hook in self.hooks:
                    batch = hook.before_step(self, batch)
                lr = learning_rate(self.config.optim, batch.step.progress, state.lr_factor)
                stats = self.step(batch, lr)

                pausing = self._must_pause(batch, stats)
                if pausing or state.step == steps:  # else a step's counts may be reported with a later one
                    stats.add(self._counted(self.sync.settle()))
                self.after_step(batch, StepDone(state.step, lr, batch.step.done, stats, pausing))
                if pausing and (ending := self._pause(stats)):
                    return ending
        return None

    def step(self, batch: LocalBatch, lr: float) -> StepStats:
        config, state, share, step = self.config, self.state, batch.share, batch.step
        if config.model.dropout or config.model.block:  # so that a resumed run draws the same
            torch.manual_seed(derive("dropout", config.seed, share.step, self.comm.rank))
        if table := self.sync.table:
            so_far = sum(step.epochs) / 2
            table.set_lr(table_rate(config.optim, step.progress, state.lr_factor, config.train.epochs, so_far))

        stats = self.train_step(share, batch.passes, lr)

        state.step = share.step
        state.position = share.after
        state.cut = step.cut
        state.lr = lr
        return self._counted(stats)

    def _counted(self, stats: StepStats) -> StepStats:
        """Stats are counted as soon as they arrive, since the next collective may fail."""
        self.state.totals.add(stats.totals)
        return stats

    def _must_pause(self, batch: LocalBatch, stats: StepStats) -> bool:
        wanted_by_hook = [hook.wants_pause(self, batch) for hook in self.hooks]
        is_at_limit = self.state.step == self.config.train.stop_after_steps
        return any(wanted_by_hook) or is_at_limit or bool(stats.requests)

    def after_step(self, batch: LocalBatch, event: StepDone) -> None:
        lap = self.meter.lap(batch.share, padding=sum(micro_batch.padding for micro_batch in batch.passes))
        event.stats.totals.add(lap)
        self.state.totals.add(lap)
        for hook in self.hooks:
            hook.after_step(self, batch, event)

    def _pause(self, stats: StepStats) -> Ending | None:
        """Returns why to stop, if there is a reason."""
        pause = Pause(stats, ends_sub_epoch=self.state.needs_evaluation)
        with ExitStack() as stack:
            for hook in self.hooks:
                stack.enter_context(hook.around_pause(pause))
            for hook in self.hooks:
                hook.at_pause(self, pause)
        self.meter.restart()
        return ending_of(stats.requests, self.state, self.config)

    def speed_up(self) -> None:
        """Compile the passes, and record the step as CUDA graphs, where those pay."""
        with activity("compiling"):
            compile_update(self.config, self.optimizer, self.comm, self.sync.device)
            self.backprop.speed_up(self.loader.balance.fraction(0), self.loader.first_lengths())
            self._record_graphs()
        self.is_sped_up = True
        self._announce_new_speed()

    def take_whole_softmax(self) -> None:
        self.backprop.sampled = None
        self._renew_graphs()
        self._announce_new_speed()

    def _announce_new_speed(self) -> None:
        self.meter.restart()
        for hook in self.hooks:
            hook.after_change_of_speed(self)

    def _record_graphs(self) -> None:
        self.train_step = self._eager_step  # the next graphs need the memory of the last
        forget_trials(self.sync.device)
        self.train_step = with_cuda_graphs(self.config, self._eager_step, self.loader.balance.fraction(0))
        if self.train_step is self._eager_step:  # a replay allocates nothing, so its peak is that of its recording
            forget_trials(self.sync.device)

    def reconfigure(self, config: Config) -> None:
        """A hook may change the run's length, and its regularisation with that."""
        before, optim = self.config.optim, config.optim
        self.config = self.checkpointer.config = config
        if optim.average != before.average:
            self.average.set_share(optim.average)
        if optim.weight_decay != before.weight_decay:
            self.optimizer.set_weight_decay(optim.weight_decay)
            self._renew_graphs()

    def _renew_graphs(self) -> None:
        """A CUDA graph holds the numbers and the kernels that it was recorded with."""
        if self.train_step is not self._eager_step:
            self._record_graphs()
