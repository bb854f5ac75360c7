"""AdamW, Muon and SGD over flat buffers, with clipping and loss scaling.

Nothing here reads a value back from the device: a non-finite step is skipped by arithmetic. torch's functional
optimizers are used instead of its classes, whose import takes seconds and whose state is not stored by name.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from hvdlm.config import OptimConfig
from hvdlm.training.muon import orthogonalize

_SCALE_GROWS_AFTER = 2000  # finite steps


class FlatParameters:
    """Makes a model's weights views of one buffer, and their gradients views of another, so either moves at once."""

    def __init__(self, model: nn.Module) -> None:
        self.named = dict(model.named_parameters())
        self.weights = torch.cat([weight.detach().flatten() for weight in self.named.values()])
        self.grads = torch.zeros_like(self.weights)
        for weight, data, grad in zip(
            self.named.values(), self.views(self.weights).values(), self.views(self.grads).values(), strict=True
        ):
            weight.data, weight.grad = data, grad

    def views(self, flat: Tensor, prefix: str = "") -> dict[str, Tensor]:
        parts = flat.split([weight.numel() for weight in self.named.values()])
        return {prefix + name: part.view(w.shape) for (name, w), part in zip(self.named.items(), parts, strict=True)}


class Optimizer:
    def __init__(self, flat: FlatParameters, config: OptimConfig, scale_loss: bool = False) -> None:
        self.config, self._scale_loss = config, scale_loss
        self._decay, self._momentum = config.weight_decay or 0.0, config.momentum or 0.0
        self._weights, self._grads = flat.views(flat.weights), flat.views(flat.grads)
        #: What the loss must be multiplied by, so that fp16 gradients do not vanish.
        self.loss_scale = flat.weights.new_full((), 4096.0 if scale_loss else 1.0)
        self._finite_steps = flat.weights.new_zeros(())
        #: Tensors by stable names, for checkpoints.
        self.state = {"loss_scale": self.loss_scale, "finite_steps": self._finite_steps} if scale_loss else {}

        by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        self._groups: dict[float, list[str]] = defaultdict(list)  # by weight decay
        for name, weight in self._weights.items():
            if config.name == "muon" and weight.dim() == 2 and name.startswith("blocks."):
                by_shape[weight.shape].append(name)
                continue
            self._groups[self._decay if weight.dim() == 2 else 0.0].append(name)
            if config.name != "sgd":
                self.state[f"step/{name}"] = weight.new_zeros(())
                self.state[f"mean/{name}"] = torch.zeros_like(weight)
                self.state[f"variance/{name}"] = torch.zeros_like(weight)
            elif self._momentum:
                self.state[f"momentum/{name}"] = torch.zeros_like(weight)
        # Matrices of one shape are orthogonalised together, a bounded number at a time.
        self._stacks: list[tuple[list[str], Tensor]] = []
        for shape, names in by_shape.items():
            for first in range(0, len(names), count := max(1, (1 << 26) // shape.numel())):
                stack = names[first : first + count]
                self._stacks.append((stack, momentum := flat.weights.new_zeros(len(stack), *shape)))
                self.state.update({f"momentum/{name}": part for name, part in zip(stack, momentum, strict=True)})

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor) -> Tensor:
        """Apply the gradients, unless they or `loss` are not finite. Returns whether they were applied."""
        norm = nn.utils.get_total_norm(self._grads.values(), foreach=True) / self.loss_scale
        finite = (norm + loss.float()).isfinite()
        divisor = self.loss_scale * ((norm / self.config.clip).clamp(min=1) if self.config.clip else 1)
        for decay, names in self._groups.items():
            self._fused_step(names, lr, decay, divisor, (~finite).float())
        for names, momentum in self._stacks:
            self._muon_step(names, momentum, lr * finite, divisor, finite)
        if self._scale_loss:
            self._finite_steps.add_(1).mul_(finite)
            grow = self._finite_steps >= _SCALE_GROWS_AFTER
            self.loss_scale.mul_(torch.where(finite, 1.0 + grow, 0.5)).clamp_(1, 2**24)
            self._finite_steps.mul_(~grow)
        return finite

    def _fused_step(self, names: list[str], lr: float, decay: float, divisor: Tensor, skip: Tensor) -> None:
        weights, grads = _pick(self._weights, names), _pick(self._grads, names)
        common = {"fused": True, "grad_scale": divisor, "found_inf": skip, "lr": lr, "weight_decay": decay}
        if self.config.name == "sgd":
            buffers = [self.state.get(f"momentum/{name}") for name in names]
            options = {"momentum": self._momentum, "dampening": 0.0, "nesterov": False, "maximize": False}
            sgd(weights, grads, buffers, **common, **options)  # type: ignore[arg-type]
        else:
            means, variances, steps = (_pick(self.state, names, f"{kind}/") for kind in ("mean", "variance", "step"))
            options = {"beta1": self.config.beta1, "beta2": self.config.beta2, "eps": 1e-8}
            options.update(amsgrad=False, maximize=False)
            adamw(weights, grads, means, variances, [], steps, **common, **options)  # type: ignore[arg-type]

    def _muon_step(self, names: list[str], momentum: Tensor, lr: Tensor, divisor: Tensor, finite: Tensor) -> None:
        grad = torch.stack(_pick(self._grads, names)).div_(divisor).nan_to_num_(0, 0, 0)
        momentum.lerp_(grad, (1 - self._momentum) * finite)
        update = orthogonalize(grad.lerp_(momentum, self._momentum))
        # Scaled to the size of an AdamW update, so that one learning rate serves both.
        update = update.float().mul_(lr * 0.2 * max(update.shape[1:]) ** 0.5)
        weights = _pick(self._weights, names)
        torch._foreach_mul_(weights, 1 - lr * self._decay)
        torch._foreach_sub_(weights, update.contiguous().unbind())


def _pick(tensors: Mapping[str, Tensor], names: list[str], prefix: str = "") -> list[Tensor]:
    return [tensors[prefix + name] for name in names]
