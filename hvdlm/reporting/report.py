"""What a report is told. Only the rank that keeps the run directory has any."""

from dataclasses import dataclass

from hvdlm.reporting.metrics import Record
from hvdlm.sync.stats import StepStats


@dataclass(frozen=True)
class StepDone:
    step: int
    lr: float
    #: The share of the run that is behind it.
    done: float
    stats: StepStats
    #: Whether an evaluation, a checkpoint or the end follows.
    pausing: bool


class Report:
    """Override what is of interest."""

    def start(self, record: Record) -> None:
        pass

    def step(self, event: StepDone) -> None:
        pass

    def sub_epoch(self, record: Record) -> None:
        pass

    def close(self) -> None:
        pass
