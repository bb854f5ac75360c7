"""One start of a job, from the user's settings to its last message."""

import gc
import logging
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from hvdlm import overrides
from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import Contents
from hvdlm.cluster.communicator import RankLost
from hvdlm.cluster.connect import Cluster, connect
from hvdlm.cluster.launch import detect
from hvdlm.errors import UserError
from hvdlm.overrides import Settings
from hvdlm.reporting import metrics
from hvdlm.runs import disks, resume
from hvdlm.runs.directory import RunDirectory
from hvdlm.training.plan import Plan, make_plan
from hvdlm.training.signals import Signals
from hvdlm.training.stopping import Ending, Watch, deadline, ending_of, meaning_of_signal
from hvdlm.training.trainer import Trainer

log = logging.getLogger(__name__)

_STOPPED_FOR = {
    Ending.STEP_LIMIT: "train.stop_after_steps",
    Ending.STOP_FILE: "the STOP file",
    Ending.SIGNAL: "a signal",
    Ending.TIME: "the time limit",
}


def train(given: Settings, env: Mapping[str, str], signals: Signals, started: float) -> Ending:
    """Join the other ranks, then train or resume. `started` is when the time limit began to run.

    Under elastic Horovod the ranks join anew whenever one is lost or gained, and go on from what they have in memory.
    """
    backend, timeout = overrides.build(given).sync.backend, resume.timeout_for_joining(given)
    job = _Job(given, env, signals, started)
    with ExitStack() as stack, _memory_advice():
        while True:
            try:
                with connect(env, backend, timeout) as cluster:
                    stack.enter_context(signals.caught_while_training())
                    ending = job.train_with(cluster)
                if ending is not Ending.REGROUP:
                    return ending
            except RankLost:
                if not detect(env).regroups:
                    raise
            _drop_the_old_trainer()


class _Job:
    """What outlives one group of ranks."""

    def __init__(self, given: Settings, env: Mapping[str, str], signals: Signals, started: float) -> None:
        self._given = given
        self._env = env
        self._signals = signals
        self._started = started
        self._path = Path(overrides.build(given).run_dir).expanduser()
        self._memory: Contents | None = None

    def train_with(self, cluster: Cluster) -> Ending:
        comm = cluster.comm
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hvdlm-")))
            run_dir = self._claim(cluster, stack, comm.rank == 0)
            plan = make_plan(self._given, comm, scratch, cluster.elastic, self._memory)
            config = plan.config
            comm.set_timeout(config.sync.timeout_seconds)
            just_the_run = shlex.quote(f"run_dir={config.run_dir}")
            comm.remedy = f"run the same command again, or with just {just_the_run}, to resume"
            if config.checkpoint.every_host:
                leads = disks.leads_disk(comm, self._path)
                run_dir = self._claim(cluster, stack, leads and not run_dir) or run_dir
            with comm.together():
                if run_dir:
                    resume.check_same_run(run_dir.path, config, plan.state)
            if ending := _nothing_to_do(plan, run_dir):
                return ending
            _introduce(cluster, plan, run_dir)
            with comm.together():
                if run_dir:
                    run_dir.note_settings(config)
            ending = self._train(plan, cluster, run_dir)
            if run_dir and ending in (Ending.STOP_FILE, Ending.FINISHED):
                run_dir.remove_stop_file()
            if cluster.leads_host:
                _say_farewell(plan, ending, comm.remedy)
            return ending

    def _claim(self, cluster: Cluster, stack: ExitStack, mine: bool) -> RunDirectory | None:
        run_dir = None
        with cluster.comm.together():
            if mine:
                run_dir = stack.enter_context(closing(RunDirectory(self._path, cluster.job)))
        return run_dir

    def _train(self, plan: Plan, cluster: Cluster, run_dir: RunDirectory | None) -> Ending:
        config = plan.config
        end = deadline(config.train.max_minutes, self._started, self._env)
        watch = Watch(self._signals, cluster, run_dir, end)
        try:
            trainer = Trainer(plan, cluster, run_dir, watch.wishes)
        except UserError:
            if run_dir:
                run_dir.withdraw_settings()
            raise
        try:
            ending = trainer.run()
            if ending is Ending.SIGNAL:
                ending = meaning_of_signal(self._signals, cluster)
            if cluster.regroups and ending in (Ending.REGROUP, Ending.HAND_OVER):
                self._memory = trainer.whole_state()
            return ending
        except RankLost:
            last = trainer.last_whole_step()
            if last:
                self._memory = last
                disks.save_last(self._path, cluster.job, last, keeps_it=run_dir is not None)
            raise


def _drop_the_old_trainer() -> None:
    """Its tensors fill the GPU, and its compiled sizes would count against torch's limit."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    gc.collect()


def _introduce(cluster: Cluster, plan: Plan, run_dir: RunDirectory | None) -> None:
    if not cluster.leads_host:
        return
    cluster.introduce()
    config = plan.config
    if not run_dir:
        log.info("Another rank shows the progress and keeps the checkpoints")
    elif cluster.elastic and cluster.host_count > 1 and not config.checkpoint.every_host:
        log.warning("unless the hosts share a disk, set checkpoint.every_host=true, or the run is lost with this one")


def _nothing_to_do(plan: Plan, run_dir: RunDirectory | None) -> Ending | None:
    config, state = plan.config, plan.state
    if plan.from_memory or state.owes_record:
        return None
    ending = ending_of((), state, config)
    if ending and run_dir:
        if store.is_run(run_dir.path):  # else the run is on another host
            metrics.restore(run_dir.path, state.step, state.records)
        finished = ending is Ending.FINISHED
        what = "is finished; raise train.epochs" if finished else "is there already; raise train.stop_after_steps"
        log.info("Nothing to do: at step %d, %s %s to go on", state.step, run_dir.path, what)
    return ending


def _say_farewell(plan: Plan, ending: Ending, how_to_resume: str) -> None:
    config, state = plan.config, plan.state
    if ending is Ending.FINISHED:
        log.info("Finished at step %d. The model is in %s", state.step, config.run_dir)
        if state.start_ppl and (best := min(state.dev_ppls, default=0)) >= state.start_ppl:
            log.warning(
                "the run never beat its start: its best dev perplexity is %.2f, and %s had %.2f. So its best "
                "checkpoint is that of step 0; fine-tune again with optim.name=%s and an optim.lr below %.3g",
                *(best, config.init_from, state.start_ppl, config.optim.name, config.optim.lr),
            )
    elif ending in (Ending.REGROUP, Ending.HAND_OVER):
        log.info("Saved at step %d, since the hosts change; the launcher goes on with those that are left", state.step)
    else:
        remedy = "raise it or set it to null to go on" if ending is Ending.STEP_LIMIT else how_to_resume
        log.info("Saved and stopped at step %d for %s; %s", state.step, _STOPPED_FOR[ending], remedy)


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(
            "out of memory; set train.micro_batch_tokens=auto, or a lower number than now (the result stays the "
            "same), or train.activation_checkpointing=true, and run the same command again"
        ) from error
