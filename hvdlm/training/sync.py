"""What the two ways of keeping ranks together have in common, and what the loop sees of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hvdlm.cluster.communicator import Communicator
from hvdlm.training.backprop import Backprop
from hvdlm.training.feed import Work
from hvdlm.training.optimizer import FlatParameters, Optimizer
from hvdlm.training.requests import Request
from hvdlm.training.state import Totals


@dataclass
class Outcome:
    """What all ranks have learned from an exchange. It is the same on each, so they all decide alike."""

    totals: Totals = field(default_factory=Totals)
    requests: set[Request] = field(default_factory=set)
    #: The longest run of non-finite steps that a rank is in. None if there was no exchange.
    failing: int | None = None
    #: For `param`: how far the ranks' changes were from their mean, relative to its size.
    drift: float | None = None

    def then(self, later: "Outcome") -> "Outcome":
        self.totals.add(later.totals)
        latest = self if later.failing is None else later
        return Outcome(self.totals, self.requests | later.requests, latest.failing, latest.drift)


@dataclass(frozen=True)
class Parts:
    comm: Communicator
    flat: FlatParameters
    optimizer: Optimizer
    backprop: Backprop
    #: This rank's wishes, which ride on the next exchange.
    requests: Callable[[], set[Request]]


class Sync(ABC):
    def __init__(self, parts: Parts) -> None:
        self.comm, self.flat, self.optimizer = parts.comm, parts.flat, parts.optimizer
        self._backprop, self._requests = parts.backprop, parts.requests
        self._failing = parts.flat.weights.new_zeros((), dtype=torch.float64)
        #: Tensors by stable names, for checkpoints. The same on all ranks.
        self.state: dict[str, Tensor] = {}

    @abstractmethod
    def step(self, work: Work, lr: float, number: int) -> Outcome:
        """Train one step. The outcome may be of earlier steps, or empty."""

    @abstractmethod
    def settle(self) -> Outcome:
        """Make the weights the same on all ranks, and return what has not been reported yet."""

    def _gradients(self, work: Work, tokens: int, before_last: Callable[[], None] = lambda: None) -> Tensor:
        """Leave the gradient of this rank's summed loss over `tokens`, and return [loss, tokens, sentences]."""
        self.flat.grads.zero_()
        counts, scale = self._on_device([0, work.tokens, work.sentences]), self.optimizer.loss_scale / tokens
        for packed in work.passes:
            if packed is work.passes[-1]:
                before_last()
            counts[0] += self._backprop(packed, scale)
        return counts

    def _update(self, lr: float, counts: Tensor) -> Tensor:
        """Take the optimizer's step, and return [loss, tokens, sentences, skipped steps] as they count."""
        finite = self.optimizer.step(lr, counts[0])
        self._failing.add_(1).mul_(~finite)
        return torch.cat([torch.where(finite, counts, 0), (~finite)[None]])

    def _votes(self) -> Tensor:
        mine = self._requests()
        return self._on_device([request in mine for request in Request])

    def _on_device(self, values: Sequence[float]) -> Tensor:
        tensor, device = torch.tensor(values, dtype=torch.float64), self.flat.weights.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    @staticmethod
    def _outcome(counts: Sequence[float], votes: Sequence[float], failing: float) -> Outcome:
        requests = {request for request, count in zip(Request, votes, strict=True) if count}
        return Outcome(Totals(counts[0], *map(round, counts[1:])), requests, round(failing))
