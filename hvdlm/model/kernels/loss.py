"""The output layer and its softmax, a chunk of tokens at a time, so that the whole logits matrix never exists.

The plain form is `F.cross_entropy(F.linear(hidden, weight, bias), targets, ignore_index=IGNORE, reduction="sum")`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdlm.common.errors import UserError
from hvdlm.model.kernels.linear import linear

#: The target of a padding token.
IGNORE = -1

#: From logits [tokens, vocabulary] and targets [tokens] to the sum of the tokens' losses.
Loss = Callable[[Tensor, Tensor], Tensor]
#: From logits, targets and a scale to losses, which are added up, and that multiple of their gradient.
SoftmaxGradient = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
#: From a chunk's rows, its logits and their gradient to the gradient that is used instead.
Correction = Callable[[slice, Tensor, Tensor], Tensor]


def chunk_rows(vocab_size: int, device: torch.device, trained: bool = True) -> int:
    """Enough for efficient products; beyond that a CPU wants to stay in its cache.

    Each chunk adds to the whole gradient of a `trained` layer, so a GPU then wants fewer and larger chunks.
    """
    fewest, logits = (256, 1 << 19) if device.type == "cpu" else (512, 1 << (27 if trained else 26))
    return max(fewest, logits // vocab_size // 64 * 64)


def output_layer(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """In 16 bits the matrix units want a multiple of 64 rows. The added ones get no probability."""
    extra = 0 if dtype == torch.float32 else -len(weight) % 64
    if extra:
        bias = F.pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, extra), value=-torch.inf)
        weight = F.pad(weight.to(dtype), (0, 0, 0, extra))
    return weight.to(dtype), None if bias is None else bias.to(dtype)


def softmax_gradient(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of each token of a chunk, and `scale` times the gradient of their sum."""
    real = (targets != IGNORE)[:, None]
    index = targets.clamp(min=0)[:, None]
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    losses = -(log_probs.gather(1, index) * real).squeeze(1)
    weights = real * scale
    if torch.compiler.is_compiling():  # a comparison fuses into one kernel, where a scatter would not
        hit = torch.arange(logits.shape[1], device=logits.device) == index
        grad = (log_probs.exp() - hit.float()) * weights
    else:
        grad = log_probs.exp_().mul_(weights).scatter_add_(1, index, -weights)
    return losses, grad.to(logits.dtype)


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are there, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target_logits: Tensor | None,
        targets: Tensor,
        scale: Tensor,
        dtype: torch.dtype,
        gradient: SoftmaxGradient,
        correction: Correction | None,
    ) -> Tensor:
        matrix, offset = output_layer(weight, bias, dtype)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if weight.requires_grad else None
        grad_bias = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        grad_targets = None if target_logits is None else torch.empty_like(target_logits)
        total = hidden.new_zeros(())
        vocab_size = len(weight)
        size = chunk_rows(vocab_size, hidden.device, weight.requires_grad)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            chunk = hidden[rows].to(dtype)
            logits = linear(chunk, matrix, offset)
            if target_logits is not None:
                columns = targets[rows, None].clamp(min=0)
                logits.scatter_(1, columns, target_logits[rows, None].to(dtype))
            losses, grad = gradient(logits, targets[rows], scale)
            if grad_targets is not None:
                grad_targets[rows, None] = grad.gather(1, columns)
                grad.scatter_(1, columns, 0)
            if correction:
                grad = correction(rows, logits, grad)
            total += losses.sum()
            grad_hidden[rows] = linear(grad, matrix.T)
            if grad_weight is not None and dtype == torch.float32:
                grad_weight.addmm_(grad.T, chunk)
            elif grad_weight is not None:
                grad_weight += (grad.T @ chunk)[:vocab_size]
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)[:vocab_size]
            del logits, grad  # before the next chunk's are made
        ctx.grads = grad_hidden, grad_weight, grad_bias, grad_targets
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad.mul_(factor) for grad in ctx.grads]
        ctx.grads = None
        return *grads, None, None, None, None, None


def summed_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: Tensor,
    dtype: torch.dtype = torch.float32,
    gradient: SoftmaxGradient = softmax_gradient,
    correction: Correction | None = None,
    target_logits: Tensor | None = None,
) -> Tensor:
    """The summed cross-entropy. Its gradients are those of `scale` times it: 16 bits need that factor early.

    Each token's entry in `target_logits` takes the place of the logit that `weight` gives its target.
    """
    return _ChunkedLoss.apply(hidden, weight, bias, target_logits, targets, scale, dtype, gradient, correction)


def gradient_of(loss: Loss, vocab_size: int) -> SoftmaxGradient:
    """In place of `softmax_gradient`, for a loss of the user's own, which must not see any padding."""

    @torch.enable_grad()
    def gradient(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        logits, real = logits.detach().requires_grad_(), targets != IGNORE
        if not real.any():
            return scale.new_zeros(()), torch.zeros_like(logits)
        total = loss(logits[real, :vocab_size].float(), targets[real])
        if not isinstance(total, Tensor) or total.dim() or not total.requires_grad:
            raise UserError("your loss must return one number as a tensor: the sum over the tokens that it is given")
        return total.detach(), torch.autograd.grad(total * scale, logits)[0]

    return gradient


def distributions(hidden: Tensor, weight: Tensor, bias: Tensor | None, as_logs: bool = True) -> Tensor:
    """[tokens, vocabulary] in float32. Each chunk's logits are normalised while they are still in the cache."""
    size = chunk_rows(len(weight), hidden.device)
    normalise = torch.log_softmax if as_logs else torch.softmax
    result = hidden.new_empty(len(hidden), len(weight), dtype=torch.float32)
    for chunk, place in zip(hidden.split(size), result.split(size), strict=True):
        normalise(linear(chunk, weight, bias), -1, dtype=torch.float32, out=place)
    return result


def log_probabilities(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, targets: Tensor) -> Tensor:
    """Of `targets[i]` after `hidden[rows[i]]`. Several targets may follow one row."""
    size = chunk_rows(len(weight), hidden.device)
    result = hidden.new_empty(len(rows), dtype=torch.float32)
    rows, order = rows.sort()
    starts = torch.arange(0, len(hidden) + size, size, device=rows.device)
    bounds = torch.searchsorted(rows, starts).tolist()
    for chunk, start in enumerate(range(0, len(hidden), size)):
        mine = slice(bounds[chunk], bounds[chunk + 1])
        if mine.start < mine.stop:
            log_probs = linear(hidden[start : start + size], weight, bias).log_softmax(-1, dtype=torch.float32)
            result[order[mine]] = log_probs[rows[mine] - start, targets[order[mine]]]
    return result
