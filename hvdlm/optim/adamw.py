"""AdamW (Loshchilov and Hutter, arXiv 1711.05101) and SGD, by torch's fused kernels.

Both work element by element, so a rank can update any stretch of a weight. We call torch's functional forms, since its
optimizer classes take seconds to import, and do not store their state by the weight's name.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from hvdlm.checkpoint.state import Placement, StateEntry
from hvdlm.config.schema import OptimConfig
from hvdlm.optim.parameters import Parameters, Piece
from hvdlm.optim.rule import Rule, Update


class AdamW(Rule):
    def __init__(
        self, parameters: Parameters, pieces: Sequence[Piece], config: OptimConfig, placement: Placement
    ) -> None:
        super().__init__(parameters, pieces, config, placement)
        self._means = self.new_state("mean")
        self._variances = self.new_state("variance")
        self._steps = [weight.new_zeros(()) for weight in self.weights]
        for piece, step in zip(pieces, self._steps, strict=True):
            self.entries.append(StateEntry.whole(f"step/{piece.name}", step, placement))

    def step(self, update: Update) -> None:
        adamw(
            self.weights,
            self.grads,
            self._means,
            self._variances,
            max_exp_avg_sqs=[],
            state_steps=self._steps,
            amsgrad=False,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            eps=1e-8,
            **_fused_options(self, update),
        )


class SGD(Rule):
    """Its weight decay joins the gradient, so with momentum it is not decoupled."""

    def __init__(
        self, parameters: Parameters, pieces: Sequence[Piece], config: OptimConfig, placement: Placement
    ) -> None:
        super().__init__(parameters, pieces, config, placement)
        self._momenta: list[Tensor | None] = [None] * len(pieces)
        if config.momentum:
            self._momenta = list(self.new_state("momentum"))

    def step(self, update: Update) -> None:
        sgd(
            self.weights,
            self.grads,
            self._momenta,
            momentum=self.config.momentum or 0.0,
            dampening=0.0,
            nesterov=False,
            **_fused_options(self, update),
        )


def _fused_options(rule: Rule, update: Update) -> dict[str, Any]:
    """The kernels divide the gradient and skip a non-finite step themselves, as they would for a `GradScaler`."""
    return {
        "fused": True,
        "lr": update.lr * rule.rate,
        "weight_decay": rule.decay,
        "grad_scale": update.divisor,
        "found_inf": update.skipped,
        "maximize": False,
    }
