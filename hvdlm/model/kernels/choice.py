"""Which attention trains on this device. On a GPU, the candidates are checked and then timed."""

import logging
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hvdlm.config import ModelConfig
from hvdlm.model.kernels.attention import Attention, Lengths, Plain, Planner
from hvdlm.model.kernels.grouped import Grouped, group_slack
from hvdlm.model.kernels.tiled import Tiled
from hvdlm.model.kernels.varlen import Varlen

log = logging.getLogger(__name__)

_TRIAL_LENGTHS = np.array([150, 70, 40, 9, 5, 1])
_WARM_UPS, _REPEATS = 2, 5
#: Another kernel must be this much faster to replace the usual one, so that noise does not decide.
_CLEAR_GAIN = 1.05


def choose_attention(config: ModelConfig, device: torch.device, dtype: torch.dtype, sample: Lengths | None) -> Planner:
    """`sample` has the lengths of a typical pass. Without it nothing is timed, and the usual kernel is taken."""
    slack = group_slack(device)
    usual = "grouped"
    plans: dict[str, Planner] = {usual: partial(Grouped.plan, slack=slack)}
    if Varlen.serves(device, dtype, config.head_width) and works("variable-length", Varlen.plan, config, device, dtype):
        usual = "variable-length"
        plans = {usual: Varlen.plan}
    tiled = partial(Tiled.plan, slack=slack, dtype=dtype)
    if device.type != "cuda" or sample is None or not works("tiled", tiled, config, device, dtype):
        return plans[usual]

    plans["tiled"] = tiled
    times = {name: milliseconds(plan, sample, config, device, dtype) for name, plan in plans.items()}
    best = "tiled" if times["tiled"] * _CLEAR_GAIN < times[usual] else usual
    log.info("Attention: %s (ms a layer: %s)", best, ", ".join(f"{name} {ms:.2f}" for name, ms in times.items()))
    return plans[best]


def milliseconds(
    plan: Planner, lengths: Lengths, config: ModelConfig, device: torch.device, dtype: torch.dtype
) -> float:
    """Of one layer, forward and backward, on a GPU."""
    attention = plan(lengths).moved(lambda tensor: tensor.to(device))
    inputs = _random_inputs(int(lengths.sum()), config, device, dtype)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(_WARM_UPS):
        _forward_and_backward(attention, inputs)
    start.record()
    for _ in range(_REPEATS):
        _forward_and_backward(attention, inputs)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / _REPEATS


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
