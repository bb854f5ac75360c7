"""Where a run stands: all that a checkpoint holds besides tensors, config and tokenizer."""

from dataclasses import asdict, dataclass, field
from typing import Any

from hvdlm.data import order
from hvdlm.data.order import Position


@dataclass
class Totals:
    """Of all ranks, over some stretch of training. Skipped steps add to `skipped_steps` only."""

    nll: float = 0.0
    tokens: int = 0
    sentences: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    collectives: int = 0

    def add(self, other: "Totals") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class RunState:
    #: The fingerprint and weight of each training corpus, and the fingerprint of the first dev set.
    corpora: list[list[Any]] = field(default_factory=list)
    dev: str | None = None
    order_version: int = order.VERSION
    step: int = 0
    position: Position = field(default_factory=Position)
    #: Of the sub-epoch under way.
    totals: Totals = field(default_factory=Totals)
    records: list[dict[str, Any]] = field(default_factory=list)
    #: Newbob's product of factors so far.
    lr_factor: float = 1.0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RunState":
        return cls(**{**stored, "position": Position(**stored["position"]), "totals": Totals(**stored["totals"])})
