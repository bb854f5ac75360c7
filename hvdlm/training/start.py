"""One start of a job, from the user's settings to its last message."""

import logging
import shlex
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from hvdlm import overrides
from hvdlm.cluster.connect import Cluster, connect
from hvdlm.errors import UserError
from hvdlm.overrides import Settings
from hvdlm.reporting import metrics
from hvdlm.runs.directory import RunDirectory
from hvdlm.training.plan import Plan, make_plan
from hvdlm.training.signals import Signals
from hvdlm.training.stopping import Ending, Watch, deadline, ending_of
from hvdlm.training.trainer import Trainer

log = logging.getLogger(__name__)

_STOPPED_FOR = {
    Ending.STEP_LIMIT: "train.stop_after_steps",
    Ending.STOP_FILE: "the STOP file",
    Ending.SIGNAL: "a signal",
    Ending.TIME: "the time limit",
}


def train(given: Settings, env: Mapping[str, str], signals: Signals, started: float) -> Ending:
    """Join the other ranks, then train or resume. `started` is when the time limit began to run."""
    asked = overrides.build(given)
    with connect(env, asked.sync.backend, asked.sync.timeout_seconds) as cluster, ExitStack() as stack:
        stack.enter_context(signals.caught(signal.SIGTERM, signal.SIGINT, signal.SIGUSR1))
        stack.enter_context(_memory_advice())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hvdlm-")))
        comm = cluster.comm
        run_dir = None
        with comm.together():
            if comm.rank == 0:
                run_dir = stack.enter_context(closing(RunDirectory(Path(asked.run_dir).expanduser())))

        plan = make_plan(given, comm, run_dir, scratch)
        config = plan.config
        comm.timeout = config.sync.timeout_seconds
        comm.remedy = f"run the same command again, or with just {shlex.quote(f'run_dir={config.run_dir}')}, to resume"
        if ending := _nothing_to_do(plan, run_dir):
            return ending

        if cluster.leads_host:
            cluster.introduce()
            if not run_dir:
                log.info("Rank 0 shows the progress and keeps the checkpoints")
        watch = Watch(signals, run_dir, deadline(config.train.max_minutes, started, env))
        ending = Trainer(plan, cluster, run_dir, watch.wishes).run()
        if run_dir and ending in (Ending.STOP_FILE, Ending.FINISHED):
            run_dir.remove_stop_file()
        _say_farewell(plan, cluster, ending)
        return ending


def _nothing_to_do(plan: Plan, run_dir: RunDirectory | None) -> Ending | None:
    config, state = plan.config, plan.state
    limit = config.train.stop_after_steps
    ending = ending_of((), state.is_finished(config), at_step_limit=limit is not None and state.step >= limit)
    if ending and run_dir:
        metrics.restore(run_dir.path, state.step, state.records)
        finished = ending is Ending.FINISHED
        what = "is finished; raise train.epochs" if finished else "is there already; raise train.stop_after_steps"
        log.info("Nothing to do: at step %d, %s %s to go on", state.step, run_dir.path, what)
    return ending


def _say_farewell(plan: Plan, cluster: Cluster, ending: Ending) -> None:
    if not cluster.leads_host:
        return
    config, state, comm = plan.config, plan.state, cluster.comm
    if ending is Ending.FINISHED:
        log.info("Finished at step %d. The model is in %s", state.step, config.run_dir)
    else:
        remedy = "raise it or set it to null to go on" if ending is Ending.STEP_LIMIT else comm.remedy
        log.info("Saved and stopped at step %d for %s; %s", state.step, _STOPPED_FOR[ending], remedy)


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(
            "out of memory; set train.micro_batch_tokens below a rank's share of train.batch_tokens (the result stays "
            "the same), or train.activation_checkpointing=true, and run the same command again"
        ) from error
