"""From measured times to the settings that would help."""

import math
from typing import Any

from hvdlm.config import Config
from hvdlm.reporting.metrics import Record

_ACCEPTABLE = 0.15  # of the computing time, spent on exchanges


def advise(record: Record, config: Config) -> str | None:
    if record["wait_share"] > 0.5:
        grad = config.sync.reduce_type == "grad"
        remedy = "sync.reduce_type=param" if grad else "sync.compress_bits or a larger sync.sync_step"
        return (
            f"most of the time goes to waiting for other ranks: try a larger train.batch_tokens, {remedy} on a slow "
            "link, or sync.rank_weights=auto for a slow host; hvdlm-doctor measures the link"
        )
    if record["data_share"] > 0.5:
        return "most of the time goes to waiting for data: if that lasts, copy the corpus to a local disk"
    return None


def recommend(step: float, latency: float, exchange: float, ranks: int) -> dict[str, Any]:
    """From the seconds of one step's computing, of an empty collective, and of summing all parameters in fp32."""
    if latency + exchange <= 2 * _ACCEPTABLE * step:  # exactness is worth more, and the backward pass hides some
        return {"reduce_type": "grad", "sync_step": 1, "compress_bits": None, "advice": "sync.reduce_type=grad"}
    # A ring's sum moves 2 (N - 1) / N of the data, and gathering 4-bit changes (N - 1) / 8 of it.
    bits = 4 if ranks < 16 else None
    period = math.ceil((latency + exchange * min(1, ranks / 16)) / (_ACCEPTABLE * step))
    advice = f"sync.reduce_type=param sync.sync_step={period}" + f" sync.compress_bits={bits}" * bool(bits)
    return {"reduce_type": "param", "sync_step": period, "compress_bits": bits, "advice": advice}
