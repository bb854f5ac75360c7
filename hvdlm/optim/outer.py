"""The optimizer that `reduce_type: param` applies to the ranks' mean change."""

from torch import Tensor

from hvdlm.checkpoint.state import StateEntry
from hvdlm.optim.flat import FlatParameters


class OuterOptimizer:
    """Nesterov momentum. With no momentum and a rate of 1, this is plain averaging."""

    def __init__(self, flat: FlatParameters, lr: float, momentum: float) -> None:
        self._lr = lr
        self._momentum = momentum
        self._velocity = flat.weights.new_zeros(flat.dense_size) if momentum else None
        views = {} if self._velocity is None else {piece.name: piece.of(self._velocity) for piece in flat.pieces}
        self.entries = [StateEntry.whole(f"outer_momentum/{name}", view) for name, view in views.items()]

    def step(self, weights: Tensor, change: Tensor) -> None:
        if self._velocity is not None:
            self._velocity.mul_(self._momentum).add_(change)
            change.add_(self._velocity, alpha=self._momentum)
        weights.add_(change, alpha=self._lr)
