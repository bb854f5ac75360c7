"""The periodic work of the training loop. `make_hooks` has its order, and evaluation.py has the largest hook."""

from contextlib import AbstractContextManager
from dataclasses import replace

from hvdlm.common.console import activity
from hvdlm.common.errors import Diverged
from hvdlm.model.kernels.sampled import SampledSoftmax
from hvdlm.optim.schedule import cools_down_soon, newbob
from hvdlm.reporting.progress import StepDone
from hvdlm.sync.stats import Request
from hvdlm.training.clock import Clock
from hvdlm.training.evaluation import EvaluationHook
from hvdlm.training.loader import LocalBatch
from hvdlm.training.sampling import SamplingHook
from hvdlm.training.stopping import ending_of
from hvdlm.training.trainer import Hook, Pause, Trainer


def make_hooks(clock: Clock | None, sampled: SampledSoftmax | None) -> list[Hook]:
    """The checkpoint comes last, so that it holds what the others have decided. A run with a budget has a `clock`."""
    budget = [BudgetHook(clock)] if clock else []
    sampling = [SamplingHook(sampled)] if sampled else []  # it reads the progress that the budget has set
    return [
        EvaluationHook(),
        NewbobHook(),
        ReportHook(clock),
        DivergenceHook(),
        LoadBalanceHook(),
        *budget,
        *sampling,
        CheckpointHook(),
    ]


class NewbobHook(Hook):
    """With `optim.schedule=newbob`, lower the rate when the dev perplexity has stopped falling."""

    def at_pause(self, trainer: Trainer, pause: Pause) -> None:
        config, state = trainer.config, trainer.state
        if pause.ends_sub_epoch and state.records[-1]["tokens"]:  # a sub-epoch of skipped steps is no plateau
            period = config.data.epoch_split if config.learns_table else 1
            state.lr_factor = newbob(config.optim, state.lr_factor, state.dev_ppls, period)


class ReportHook(Hook):
    """Tell the reports of each step and each sub-epoch."""

    def __init__(self, clock: Clock | None) -> None:
        self._clock = clock

    def after_step(self, trainer: Trainer, batch: LocalBatch, event: StepDone) -> None:
        if self._clock:
            event = replace(event, seconds_to_go=self._clock.seconds_to_go(event.done))
        for report in trainer.reports:
            report.step(event)

    def at_pause(self, trainer: Trainer, pause: Pause) -> None:
        if pause.ends_sub_epoch:
            for report in trainer.reports:
                report.sub_epoch(trainer.state.records[-1])


class DivergenceHook(Hook):
    """End a run whose steps are no longer finite."""

    def after_step(self, trainer: Trainer, batch: LocalBatch, event: StepDone) -> None:
        failing = event.stats.failing or 0
        if failing >= trainer.config.train.max_skipped_steps:
            raise Diverged(event.step, f"{failing} steps in a row had a non-finite loss or gradient")


class LoadBalanceHook(Hook):
    """With `sync.rank_weights=auto`, let the ranks' shares follow their speeds."""

    def after_step(self, trainer: Trainer, batch: LocalBatch, event: StepDone) -> None:
        balance = trainer.loader.balance
        balance.observe(event.step, batch.share.tokens, trainer.meter.busy_seconds)
        if event.stats.failing is not None:  # the ranks have just exchanged
            balance.compare(event.step, trainer.backprop.compiled)


class BudgetHook(Hook):
    """With `train.budget_minutes`, let the clock time the run, and bend its schedule."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def after_change_of_speed(self, trainer: Trainer) -> None:
        self._clock.restart()

    def before_step(self, trainer: Trainer, batch: LocalBatch) -> LocalBatch:
        paced = self._clock.paced(batch.share.step, batch.step)
        trainer.reconfigure(self._clock.config)
        return batch.with_step(paced)

    def after_step(self, trainer: Trainer, batch: LocalBatch, event: StepDone) -> None:
        self._clock.after_step(event.step, batch.step)
        trainer.reconfigure(self._clock.config)

    def around_pause(self, pause: Pause) -> AbstractContextManager[None]:
        return self._clock.pausing(evaluates=pause.ends_sub_epoch)

    def at_pause(self, trainer: Trainer, pause: Pause) -> None:
        self._clock.count_time()


class CheckpointHook(Hook):
    """Save at each pause. It asks for one before the rate cools down, since a longer run can go on from there."""

    def wants_pause(self, trainer: Trainer, batch: LocalBatch) -> bool:
        state, step = trainer.state, batch.step
        if not state.stable_step and cools_down_soon(trainer.config.optim, step.progress, step.done):
            state.stable_step = state.step
            return True
        return False

    def at_pause(self, trainer: Trainer, pause: Pause) -> None:
        state, stats = trainer.state, pause.stats
        is_ending = ending_of(stats.requests, state, trainer.config) is not None
        must_save = is_ending or pause.ends_sub_epoch or state.step == state.stable_step
        # Amid non-finite steps the weights are suspect, and must not push good checkpoints out.
        if must_save or not stats.failing or Request.SAVE_FAILED in stats.requests:
            with activity("saving a checkpoint"):
                trainer.checkpointer.save(wait=is_ending)
