"""Which attention trains on this device."""

import logging
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hvdlm.config import ModelConfig
from hvdlm.model.kernels.attention import Attention, Plain, Planner
from hvdlm.model.kernels.grouped import Grouped, group_slack
from hvdlm.model.kernels.varlen import Varlen

log = logging.getLogger(__name__)

_TRIAL_LENGTHS = np.array([150, 70, 40, 9, 5, 1])


def choose_attention(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Planner:
    if Varlen.serves(device, dtype, config.head_width) and works("variable-length", Varlen.plan, config, device, dtype):
        return Varlen.plan
    return partial(Grouped.plan, slack=group_slack(device))


def works(name: str, plan: Planner, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Try it against the plain one: kernels' signatures and limits change between releases of torch."""
    inputs = _random_inputs(int(_TRIAL_LENGTHS.sum()), config, device, dtype)
    try:
        found = _forward_and_backward(plan(_TRIAL_LENGTHS).moved(lambda tensor: tensor.to(device)), inputs)
        expected = _forward_and_backward(Plain(_TRIAL_LENGTHS.tolist()), inputs)
        for ours, plain in zip(found, expected, strict=True):
            if not (ours - plain).float().norm() <= 0.03 * plain.float().norm():
                raise ArithmeticError("its results differ from plain attention's")
    except Exception as error:
        log.warning("%s attention does not work here, so training goes on without it (%.100s)", name, error)
        return False
    return True


def _random_inputs(tokens: int, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    heads = [config.heads, config.key_heads, config.key_heads]
    drawn = [torch.randn(tokens, count, config.head_width, generator=random) for count in heads]
    return [tensor.to(device, dtype).requires_grad_() for tensor in drawn]


def _forward_and_backward(attention: Attention, inputs: list[Tensor]) -> list[Tensor]:
    q, k, v = inputs
    attended = attention(q, k, v, 0)
    return [attended.detach(), *torch.autograd.grad(attended, inputs, attended.detach())]
