"""What ranks learn from an exchange, as plain numbers."""

from dataclasses import dataclass, field
from enum import Enum


class Request(Enum):
    """A reason to pause that one rank notices, and all must act on at the same step."""

    CHECKPOINT = "checkpoint"
    SAVE_FAILED = "save_failed"
    STOP_FILE = "stop_file"
    SIGNAL = "signal"
    TIME = "time_limit"
    REGROUP = "regroup"


@dataclass
class Totals:
    """Of all ranks, over some stretch of training. Skipped steps add to `skipped_steps` only."""

    nll: float = 0.0
    tokens: int = 0
    sentences: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    wire_bytes: int = 0
    collectives: int = 0

    def add(self, other: "Totals") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class News:
    """It is the same on each rank, so they all decide alike."""

    totals: Totals = field(default_factory=Totals)
    requests: set[Request] = field(default_factory=set)
    #: The longest run of non-finite steps that a rank is in. None if there was no exchange.
    failing: int | None = None
    #: For `param`: how far the ranks' changes were from their mean, relative to its size.
    drift: float | None = None

    def add(self, later: "News") -> None:
        self.totals.add(later.totals)
        self.requests |= later.requests
        if later.failing is not None:
            self.failing = later.failing
            self.drift = later.drift
