"""When to pause or end: what one rank requests, and what all then decide."""

import logging
import math
import shlex
import time
from collections import deque
from collections.abc import Collection, Mapping
from enum import Enum
from statistics import median_high

from hvdlm.checkpoint import store
from hvdlm.config.schema import Config
from hvdlm.reporting.progress import perplexities
from hvdlm.runs.directory import RunDirectory
from hvdlm.runs.run_state import RunState
from hvdlm.sync.stats import Request
from hvdlm.training.signals import Signals

log = logging.getLogger(__name__)


class Ending(Enum):
    """The first five are the words of `--status-file`."""

    FINISHED = "finished"
    STOP_FILE = "stop_file"
    SIGNAL = "signal"
    TIME = "time_limit"
    STEP_LIMIT = "step_limit"
    #: The hosts change. This rank joins the new group, or leaves the run to the ranks that the launcher has next.
    REGROUP = "regroup"
    HAND_OVER = "hand_over"


_STOPPED_FOR = {
    Ending.STEP_LIMIT: "train.stop_after_steps",
    Ending.STOP_FILE: "the STOP file",
    Ending.SIGNAL: "a signal",
    Ending.TIME: "the time limit",
}


def ending_of(requests: Collection[Request], state: RunState, config: Config) -> Ending | None:
    reasons = {
        Ending.FINISHED: state.is_finished(config),
        Ending.STOP_FILE: Request.STOP_FILE in requests,
        Ending.SIGNAL: Request.SIGNAL in requests,
        Ending.TIME: Request.TIME in requests,
        Ending.STEP_LIMIT: state.step >= (config.train.stop_after_steps or math.inf),
        Ending.REGROUP: Request.HOSTS_CHANGED in requests,
    }
    return next((ending for ending, holds in reasons.items() if holds), None)


def say_nothing_to_do(ending: Ending, config: Config, state: RunState) -> None:
    finished = ending is Ending.FINISHED
    what = "is finished; raise train.epochs" if finished else "is there already; raise train.stop_after_steps"
    log.info("Nothing to do: at step %d, %s %s to go on", state.step, config.run_dir, what)


def say_farewell(ending: Ending, config: Config, state: RunState, how_to_resume: str, keeps_run: bool) -> None:
    if ending is Ending.FINISHED:
        if state.start_ppl and (best := min(state.dev_ppls, default=0)) >= state.start_ppl:
            log.warning(
                "the run never beat its start: its best dev perplexity is %.2f, and %s had %.2f; fine-tune again "
                "with optim.name=%s and an optim.lr below %.3g",
                *(best, config.init_from, state.start_ppl, config.optim.name, config.optim.lr),
            )
        if keeps_run and config.data.train and not config.model.block:
            log.info("Counts of the text would lower the perplexity further: %s", _mixing_command(config))
        log.info("Finished at step %d%s", state.step, f". {_the_model(config)}" if keeps_run else "")
    elif ending in (Ending.REGROUP, Ending.HAND_OVER):
        log.info("Saved at step %d, since the hosts change; the launcher goes on with those that are left", state.step)
    else:
        remedy = "raise it or set it to null to go on" if ending is Ending.STEP_LIMIT else how_to_resume
        log.info("Saved and stopped at step %d for %s; %s", state.step, _STOPPED_FOR[ending], remedy)


def _the_model(config: Config) -> str:
    """What the run's directory means as a MODEL, which need not be its last checkpoint."""
    model = store.find(config.run_path)
    where = f"The model is in {config.run_dir}: that of step {model.step}"
    if not model.dev_results:
        return where
    return f"{where}, with a dev perplexity of {perplexities(model.dev_results[0])}"


def _mixing_command(config: Config) -> str:
    corpora = dict.fromkeys(source.path for source in config.data.train)
    dev = config.data.dev[0] if config.data.dev else "DEV.txt"
    return shlex.join(["hvdlm-mix", config.run_dir, *corpora, "--dev", dev, "--output", f"{config.run_path}-mixed"])


def deadline(max_minutes: float | None, started: float, env: Mapping[str, str]) -> float | None:
    """When the job must have left, as a Unix time."""
    limits = [started + 60 * max_minutes] if max_minutes else []
    slurm = env.get("SLURM_JOB_END_TIME", "")
    if slurm.isdecimal() and int(slurm):
        to_requeue = min(60.0, max(0.0, int(slurm) - started) / 10)
        limits.append(int(slurm) - to_requeue)
    return min(limits, default=None)


class Watch:
    """Every rank watches for signals. One that keeps the run directory also watches that, and the clock."""

    def __init__(self, signals: Signals, run_dir: RunDirectory | None, end: float | None) -> None:
        self._signals = signals
        self._run_dir = run_dir
        self._end = end
        self._looked: float | None = None
        self._gaps: deque[float] = deque([0.0], maxlen=20)
        self._longest_gap = 0.0
        #: Whether the run follows the clock, and will have ended when the job does.
        self._finishes_in_time = False

    @property
    def save_seconds(self) -> float:
        return self._run_dir.save_seconds if self._run_dir else 0.0

    def restart(self) -> None:
        """What the job has done since the last request will not come again."""
        self._looked = None

    def ends_before(self, budget_left: float, budget: float) -> bool:
        """Whether the job must leave a part of the budget to a later one. It finishes early to avoid a short one."""
        negligible = max(0.02 * budget, min(0.15 * budget, 90))
        return self._end is not None and self._end - time.time() < budget_left - negligible

    def time_to_finish_in(self, budget_left: float, budget: float) -> float:
        self._finishes_in_time = not self.ends_before(budget_left, budget)
        if self._end is None or not self._finishes_in_time:
            return budget_left
        return min(budget_left, self._end - time.time())

    def requests(self) -> set[Request]:
        requests = set()
        if self._signals.told_to_leave or self._signals.told_to_stop:
            requests.add(Request.SIGNAL)
        if self._run_dir:
            requests |= self._run_dir.requests()
            if self._is_late():
                requests.add(Request.TIME)
        return requests

    def _is_late(self) -> bool:
        now = time.time()
        self._gaps.append(now - (self._looked or now))
        self._looked = now
        # The longest gap includes an evaluation, which may come again before the next look.
        self._longest_gap = max(self._longest_gap, self._gaps[-1])
        reserve = self._longest_gap + 2 * median_high(self._gaps) + 2 * self.save_seconds + 1
        return self._end is not None and now + (0 if self._finishes_in_time else reserve) > self._end
