"""From settings and a run directory to a Job that is ready to step."""

import logging
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import Checkpoint
from hvdlm.cluster.connect import Cluster
from hvdlm.config import Config
from hvdlm.overrides import Settings
from hvdlm.training import metrics, resume
from hvdlm.training.assemble import assemble
from hvdlm.training.corpora import Corpora, open_corpora
from hvdlm.training.job import Job, Lead
from hvdlm.training.meter import peak_flops
from hvdlm.training.report import Reporter
from hvdlm.training.requests import Request, Signals, Watch
from hvdlm.training.run_dir import RunDir
from hvdlm.training.saver import Saver
from hvdlm.training.state import RunState
from hvdlm.training.summary import summarize

log = logging.getLogger(__name__)


class Start:
    """Only rank 0 reads or writes the run directory, so hosts need no shared disk."""

    def __init__(self, cluster: Cluster, run_dir: Path, stack: ExitStack, signals: Signals) -> None:
        self.cluster, self.comm, self.run_dir, self.stack, self.signals = cluster, cluster.comm, run_dir, stack, signals
        self.checkpoint: Checkpoint | None = None
        self.lead: Lead | None = None

    def configure(self, given: Settings) -> Config:
        comm, base = self.comm, {}
        with comm.together():
            if comm.rank == 0:
                self.folder = RunDir(self.run_dir, self.stack)
                self.checkpoint = store.newest(self.run_dir)
                base = resume.inherited(self.run_dir, self.checkpoint, given)
        base, stored = comm.broadcast_json([base, self.checkpoint and self.checkpoint.run], "stored")
        with comm.together():
            config = resume.layered(base, given, comm.size)
            if self.checkpoint:
                resume.check_settings(config, self.checkpoint)
            config.check()
        self.state = RunState.from_json(stored) if stored else RunState()
        comm.timeout = config.sync.timeout_seconds
        comm.remedy = f"run the same command again, or with just {shlex.quote(f'run_dir={config.run_dir}')}, to resume"
        idle = self._is_finished(config) and not given.keys() & {"data.train", "data.dev"}
        if all(comm.gather_json(idle, "idle")):
            return config  # its corpus may be long gone
        scratch = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="hvdlm-")))
        self.corpora = open_corpora(config, comm, scratch)
        with comm.together():
            self.source = self._check_source(config, self.corpora)
        return config

    def _check_source(self, config: Config, corpora: Corpora) -> Checkpoint | None:
        identity = [[corpus.fingerprint, weight] for corpus, weight in zip(corpora.train, corpora.weights, strict=True)]
        now = RunState(identity, corpora.dev[0].fingerprint if corpora.dev else None)
        source = self.checkpoint
        if not source and config.init_from and self.comm.rank == 0:
            resume.check_init(config, source := store.find(config.init_from))
        if source:
            owner = config.run_dir if self.checkpoint else str(config.init_from)
            source.tokenizer().require_same(owner, corpora.tokenizer, corpora.train[0].path)
        if self.checkpoint:
            resume.check_data(config, self.state, now)
        self.state.corpora, self.state.dev = now.corpora, now.dev
        return source

    def _is_finished(self, config: Config) -> bool:
        return self.state.position.sub_epoch >= config.train.epochs * config.data.epoch_split

    def nothing_to_do(self, config: Config) -> str | None:
        finished, limit = self._is_finished(config), config.train.stop_after_steps
        if not finished and (limit is None or self.state.step < limit):
            return None
        if self.comm.rank == 0:
            metrics.restore(self.run_dir, self.state.step, self.state.records)
            what = "is finished; raise train.epochs" if finished else "is there already; raise train.stop_after_steps"
            log.info("Nothing to do: at step %d, %s %s to go on", self.state.step, self.run_dir, what)
        return "finished" if finished else "step_limit"

    def prepare(self, config: Config, end: float | None) -> Job:
        if self.cluster.leads_host:
            self.cluster.introduce()
        job = assemble(config, self.cluster, self.corpora, self.state, self.source, self._requests)
        with self.comm.together():
            if self.comm.rank == 0:
                self.lead = job.lead = self._take_lead(job, end)
            elif self.cluster.leads_host:
                log.info("Training; rank 0 shows the progress and keeps the checkpoints")
        job.meter.restart()
        return job

    def _take_lead(self, job: Job, end: float | None) -> Lead:
        config, run_dir, state = job.config, self.run_dir, self.state
        self.folder.begin(config, state)
        summarize(job)
        if self.source:
            log.info(
                "%s %s, step %d", "Resuming from" if state.step else "Fine-tuning", self.source.path, self.source.step
            )
        size = job.sync.flat.weights.nbytes + sum(tensor.nbytes for tensor in job.training_tensors.values())
        saver = Saver(run_dir, config.checkpoint, self.folder.lock.check, size)
        self.stack.callback(saver.close)
        peaks = [peak_flops(member.device) or 0 for member in self.cluster.members]
        peak_rate = sum(peaks) / job.model.flops_per_token if all(peaks) else None
        records = metrics.Metrics(run_dir, state.step, config.log.tensorboard)
        reporter = Reporter(config, records, job.meter, job.feed.order.done(state.position), peak_rate)
        self.stack.callback(reporter.close)
        profiler = self.stack.enter_context(_profiler(run_dir / "trace.json")) if config.log.profile else None
        return Lead(
            saver, Watch(run_dir / "STOP", config.checkpoint.every_minutes, end), reporter, profiler, self.folder.lock
        )

    def _requests(self) -> set[Request]:
        requests = {Request.SIGNAL} if self.signals.received else set()
        if self.lead:
            requests |= self.lead.watch.requests(self.lead.saver.seconds)
            requests |= {Request.SAVE_FAILED} if self.lead.saver.failed else set()
        return requests


def _profiler(path: Path) -> torch.profiler.profile:
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=3, warmup=2, active=5, repeat=1),
        on_trace_ready=lambda profile: profile.export_chrome_trace(str(path)),
    )
