"""`optim.average`. A moving average of the weights is the run's model: it is what is evaluated and saved."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from hvdlm.checkpoint.state import State, StateEntry
from hvdlm.optim.flat import FlatParameters

#: The kind under which a checkpoint keeps the weights that training goes on from.
_LATEST = "latest"


class MovingAverage:
    """With no `share` there is none, and the model is the latest weights."""

    def __init__(self, flat: FlatParameters, share: float | None) -> None:
        """`flat` holds the model so far. On a resume, restoring `state` then puts the latest weights there."""
        self._flat = flat
        self._share = share
        self._average = flat.weights.clone() if share else None

    @property
    def state(self) -> State:
        latest = self._flat.views(self._flat.weights) if self._share else {}
        return State([StateEntry.whole(f"{_LATEST}/{name}", weight) for name, weight in latest.items()], [_LATEST])

    def update(self, step: int) -> None:
        """Its memory grows with the steps so far, so the run's length plays no part."""
        if self._share and self._average is not None:
            dense = slice(self._flat.dense_size)
            self._average[dense].lerp_(self._flat.weights[dense], min(1.0, 1 / (self._share * step)))

    def model_for(self, latest: Tensor) -> Tensor:
        """A table is not averaged, since a step must not cost as much as all of its rows."""
        if self._average is None:
            return latest
        table = slice(self._flat.dense_size, None)
        self._average[table] = latest[table]
        return self._average

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Copied in and out, since compiled code and CUDA graphs hold the weights' addresses."""
        if self._average is None:
            yield
            return
        weights = self._flat.weights
        latest = weights.to("cpu", copy=True)  # a GPU may be full
        weights.copy_(self.model_for(weights))
        try:
            yield
        finally:
            weights.copy_(latest)
