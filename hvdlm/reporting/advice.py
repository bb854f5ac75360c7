"""Recommending settings from measured times."""

import math
from typing import Any

from hvdlm.config import Config
from hvdlm.reporting.metrics import Record

_ACCEPTABLE = 0.3  # allreduce time relative to compute time; the backward pass hides some of it
#: The increase in perplexity, in percent, for each gradient bit width. See docs/benchmarks.md.
_GRADIENT_COSTS = {32: 0.0, 16: 0.0, 1: 3.5}
_SCALE_BITS = 0.125
_SHORTEST_PERIOD = 4


def advise(record: Record, config: Config) -> str | None:
    if record["wait_share"] > 0.5:
        grad = config.sync.reduce_type == "grad"
        remedy = "sync.grad_bits=1 or sync.reduce_type=param" if grad else "a larger sync.overlap_steps"
        return (
            f"most of the time goes to waiting for other ranks: try a larger train.batch_tokens, {remedy} on a slow "
            "link, or sync.rank_weights=auto for a slow host; hvdlm-doctor measures the link"
        )
    if record["data_share"] > 0.5:
        return "most of the time goes to waiting for data: if that lasts, copy the corpus to a local disk"
    return None


def recommend(step: float, latency: float, exchange: float, ranks: int) -> dict[str, Any]:
    """Choose sync settings, given the seconds for computing a step, an empty collective and a full fp32 allreduce."""

    def seconds_in(bits: int) -> float:
        legs = 2 if bits < 32 and ranks > 2 else 1
        return legs * latency + exchange * (bits + _SCALE_BITS) / 32

    for bits, cost in _GRADIENT_COSTS.items():
        if seconds_in(bits) <= _ACCEPTABLE * step:
            advice = "sync.reduce_type=grad" + f" sync.grad_bits={bits}" * (bits < 32)
            return _choice("grad", bits, 1, None, 0, advice, cost)
    overlap = math.ceil(seconds_in(2) / step)
    period = max(_SHORTEST_PERIOD, 2 * overlap)
    advice = (
        f"sync.reduce_type=param sync.sync_step={period} sync.period_growth=0.04 sync.compress_bits=2 "
        f"sync.overlap_steps={overlap} sync.outer_lr=0.92 sync.outer_momentum=0 sync.outer_stretch=true"
    )
    return _choice("param", 32, period, 2, overlap, advice, _averaging_cost(ranks, period))


def _averaging_cost(ranks: int, period: int) -> float:
    """A rough fit to docs/benchmarks.md: it grows with the ranks, and slowly with the period."""
    return round((ranks - 1) ** 0.8 * 1.7 * (period / _SHORTEST_PERIOD) ** 0.5, 1)


def _choice(
    reduce_type: str, grad_bits: int, period: int, bits: int | None, overlap: int, advice: str, cost: float
) -> dict[str, Any]:
    settings = {"reduce_type": reduce_type, "grad_bits": grad_bits, "sync_step": period, "compress_bits": bits}
    return {**settings, "overlap_steps": overlap, "advice": advice, "expected_extra_ppl_percent": cost}
