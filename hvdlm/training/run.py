"""One start of a job, from the user's settings to its last message."""

import logging
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from hvdlm import overrides
from hvdlm.cluster.connect import connect
from hvdlm.errors import UserError
from hvdlm.overrides import Settings
from hvdlm.training.loop import train
from hvdlm.training.requests import Request, Signals, deadline
from hvdlm.training.start import Start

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
        start = Start(cluster, Path(asked.run_dir).expanduser(), stack, signals)
        config = start.configure(given)
        if reason := start.nothing_to_do(config):
            return reason
        job = start.prepare(config, deadline(config.train.max_minutes, started, env))
        reason = train(job)
        if job.lead and reason in (Request.STOP_FILE.value, "finished"):
            job.lead.watch.stop_file.unlink(missing_ok=True)
        if cluster.leads_host and reason == "finished":
            log.info("Finished at step %d. The model is in %s", job.state.step, config.run_dir)
        elif cluster.leads_host:
            remedy = "raise it or set it to null to go on" if reason == "step_limit" else cluster.comm.remedy
            log.info("Saved and stopped at step %d for %s; %s", job.state.step, _STOPPED[reason], remedy)
        return reason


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
