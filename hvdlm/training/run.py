"""One start of a job, from the user's settings to its last message."""

import logging
import shlex
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from hvdlm import files, overrides
from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import Checkpoint
from hvdlm.cluster.connect import Cluster, connect
from hvdlm.config import Config
from hvdlm.errors import UserError
from hvdlm.overrides import Settings
from hvdlm.training import metrics, resume
from hvdlm.training.assemble import assemble, summarize
from hvdlm.training.corpora import Corpora, open_corpora
from hvdlm.training.job import Job, Lead
from hvdlm.training.lock import RunLock
from hvdlm.training.loop import train
from hvdlm.training.meter import peak_flops
from hvdlm.training.report import Reporter
from hvdlm.training.requests import Request, Signals, Watch, deadline
from hvdlm.training.saver import Saver
from hvdlm.training.state import RunState

log = logging.getLogger(__name__)

_STOPPED = {
    "step_limit": "train.stop_after_steps",
    Request.STOP_FILE.value: "the STOP file",
    Request.SIGNAL.value: "a signal",
    Request.TIME.value: "the time limit",
}


def run(given: Settings, env: Mapping[str, str], signals: Signals, started: float) -> str:
    """Train or resume, and return `finished` or the reason for stopping."""
    asked = overrides.build(given)
    with connect(env, asked.sync.backend, asked.sync.timeout_seconds) as cluster, ExitStack() as stack:
        stack.enter_context(signals.caught(signal.SIGTERM, signal.SIGINT, signal.SIGUSR1))
        stack.enter_context(_memory_advice())
        start = _Start(cluster, Path(asked.run_dir).expanduser(), stack, signals)
        config = start.configure(given)
        if reason := start.nothing_to_do(config):
            return reason
        job = start.prepare(config, deadline(config.train.max_minutes, started, env))
        reason = train(job)
        if job.lead and job.lead.watch.stop_file.exists():
            job.lead.watch.stop_file.unlink()
        if cluster.leads_host and reason == "finished":
            log.info("Finished at step %d. The model is in %s", job.state.step, config.run_dir)
        elif cluster.leads_host:
            log.info("Saved and stopped at step %d for %s; %s", job.state.step, _STOPPED[reason], cluster.comm.remedy)
        return reason


class _Start:
    """Only rank 0 reads or writes the run directory, so hosts need no shared disk."""

    def __init__(self, cluster: Cluster, run_dir: Path, stack: ExitStack, signals: Signals) -> None:
        self.cluster, self.comm, self.run_dir, self.stack, self.signals = cluster, cluster.comm, run_dir, stack, signals
        self.checkpoint: Checkpoint | None = None
        self.lead: Lead | None = None
        self.notes = _Notes()

    def configure(self, given: Settings) -> Config:
        comm, base = self.comm, {}
        with comm.together():
            if comm.rank == 0:
                self._claim()
                self.checkpoint = store.newest(self.run_dir)
                base = resume.inherited(self.run_dir, self.checkpoint, given)
        base, stored = comm.broadcast_json([base, self.checkpoint and self.checkpoint.run], "stored")
        with comm.together():
            config = overrides.build({**base, **given})
            if self.checkpoint:
                resume.check_settings(config, self.checkpoint)
            config.check()
        self.state = RunState.from_json(stored) if stored else RunState()
        comm.timeout = config.sync.timeout_seconds
        comm.remedy = f"run the same command again, or with just {shlex.quote(f'run_dir={config.run_dir}')}, to resume"
        if self.state.step and self._is_finished(config) and not given.keys() & {"data.train", "data.dev"}:
            return config  # its corpus may be long gone
        scratch = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="hvdlm-")))
        self.corpora = open_corpora(config, comm, scratch)
        with comm.together():
            self.source = self._check_source(config, self.corpora)
        return config

    def _claim(self) -> None:
        logging.getLogger("hvdlm").addHandler(self.notes)
        self.stack.callback(logging.getLogger("hvdlm").removeHandler, self.notes)
        made = [path for path in [self.run_dir, *self.run_dir.parents] if not path.exists()]
        if self.run_dir.is_file() or (self.run_dir / "checkpoint.json").exists():
            raise UserError(f"run_dir={self.run_dir} is a file or a checkpoint; name a run's directory, or a new one")
        taken = [name for name in ("config.yaml", metrics.FILE, "train.log") if (self.run_dir / name).exists()]
        if taken and not store.is_run(self.run_dir):
            raise UserError(f"{self.run_dir} is not a run, and its {taken[0]} would be lost; choose another run_dir")
        self.run_dir.mkdir(parents=True, exist_ok=True)
        self.stack.callback(_remove_if_unused, made)
        self.lock = RunLock(self.run_dir)
        self.stack.callback(self.lock.release)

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
        (run_dir / "checkpoints").mkdir(exist_ok=True)
        store.tidy(run_dir, state.step)
        files.write_text(run_dir / "config.yaml", overrides.to_yaml(config))
        metrics.restore(run_dir, state.step, state.records)
        self.notes.open(run_dir / "train.log")
        summarize(job)
        if self.source:
            log.info(
                "%s %s, step %d", "Resuming from" if state.step else "Fine-tuning", self.source.path, self.source.step
            )
        size = job.sync.flat.weights.nbytes + sum(tensor.nbytes for tensor in job.training_tensors.values())
        saver = Saver(run_dir, config.checkpoint, self.lock.check, size)
        self.stack.callback(saver.close)
        peaks = [peak_flops(member.device) or 0 for member in self.cluster.members]
        peak_rate = sum(peaks) / job.model.flops_per_token if all(peaks) else None
        records = metrics.Metrics(run_dir, state.step, config.log.tensorboard)
        reporter = Reporter(config, records, job.meter, job.feed.order.done(state.position), peak_rate)
        self.stack.callback(reporter.close)
        profiler = self.stack.enter_context(_profiler(run_dir / "trace.json")) if config.log.profile else None
        return Lead(saver, Watch(run_dir / "STOP", config.checkpoint.every_minutes, end), reporter, profiler)

    def _requests(self) -> set[Request]:
        requests = {Request.SIGNAL} if self.signals.received else set()
        if self.lead:
            requests |= self.lead.watch.requests(self.lead.saver.seconds)
            requests |= {Request.SAVE_FAILED} if self.lead.saver.failed else set()
        return requests


class _Notes(logging.Handler):
    """`train.log`. Notes are held back until the run is sure to start, so that a refusal leaves nothing behind."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path: Path | None = None
        self._lines: list[str] = []

    def open(self, path: Path) -> None:
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record) + "\n")
        if self._path:
            with suppress(OSError), open(self._path, "a", encoding="utf-8", errors="replace") as file:
                file.writelines(self._lines)
            self._lines.clear()


def _remove_if_unused(directories: list[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()


def _profiler(path: Path) -> torch.profiler.profile:
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=3, warmup=2, active=5, repeat=1),
        on_trace_ready=lambda profile: profile.export_chrome_trace(str(path)),
    )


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
