"""`optim.average`. A moving average of the weights is the run's model: it is what is evaluated and saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from hvdlm.checkpoint.state import State
from hvdlm.optim.parameters import Parameters

#: The kind under which a checkpoint keeps the weights that training goes on from.
_LATEST = "latest"


class MovingAverage:
    """With no `share` there is none. A table is not averaged, since a step must not cost as much as all its rows."""

    def __init__(self, parameters: Parameters, share: float | None) -> None:
        """`parameters` hold the model so far. On a resume, restoring `state` then puts the latest weights there."""
        self._share = share
        self._latest = {piece.name: parameters.weight_of(piece) for piece in parameters.pieces} if share else {}
        self.weights = {name: weight.clone() for name, weight in self._latest.items()}
        averaged = [entry for entry in parameters.trained() if entry.name in self.weights]
        self.state = State([replace(entry, name=f"{_LATEST}/{entry.name}") for entry in averaged], [_LATEST])

    def update(self, step: int) -> None:
        """Its memory grows with the steps so far, so the run's length plays no part."""
        if self._share:
            rate = min(1.0, 1 / (self._share * step))
            torch._foreach_lerp_(list(self.weights.values()), list(self._latest.values()), rate)

    @contextmanager
    def in_the_model(self, part: float = 1.0) -> Iterator[None]:
        """So large a `part` of the average, mixed with the latest weights.

        It is copied in and out, since compiled code and CUDA graphs hold the weights' addresses.
        """
        aside = {name: weight.to("cpu", copy=True) for name, weight in self._latest.items()}  # a GPU may be full
        for name, weight in self._latest.items():
            weight.lerp_(self.weights[name], part)
        try:
            yield
        finally:
            for name, weight in self._latest.items():
                weight.copy_(aside[name])

    def keep(self, part: float) -> None:
        """Make that mix the average, to the last bit as `in_the_model` has it."""
        for name, weight in self._latest.items():
            self.weights[name].copy_(weight.lerp(self.weights[name], part))
