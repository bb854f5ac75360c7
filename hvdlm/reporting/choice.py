"""From the settings to a run's reports."""

from collections.abc import Sequence
from pathlib import Path

from hvdlm.config import Config
from hvdlm.reporting.meter import Meter
from hvdlm.reporting.metrics import Callback, Metrics
from hvdlm.reporting.profiler import Profiler
from hvdlm.reporting.progress import Progress
from hvdlm.reporting.report import Report


def make_reports(
    config: Config, run_dir: Path, meter: Meter, step: int, done: float, callbacks: Sequence[Callback]
) -> list[Report]:
    """For a run that starts after `step`, with the share `done` behind it."""
    metrics = Metrics(run_dir, step, config.log.tensorboard, callbacks)
    reports: list[Report] = [Progress(config, metrics, meter, done)]
    if config.log.profile:
        reports.append(Profiler(run_dir / "trace.json"))
    return reports
