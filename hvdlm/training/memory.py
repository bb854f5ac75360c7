"""What fits a device: the model at all, and how many tokens in one pass."""

import logging
import math

import torch
from torch import Tensor

from hvdlm.cluster.cores import memory_limit
from hvdlm.config import Config, TrainConfig
from hvdlm.errors import UserError
from hvdlm.model.transformer import outline
from hvdlm.training.backprop import Backprop

log = logging.getLogger(__name__)

#: Bytes a parameter: the weights and gradients, and what comes later: the optimizer's state, and the sync's or a copy.
_HELD, _TO_COME = 8, 12
_SAMPLE = 256  # tokens
_FEWEST = 16
#: By default. A larger pass only takes more memory there.
LARGEST_ON_CPU = 4096


def capacity(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else memory_limit()


def require_room(config: Config, vocab_size: int, device: torch.device, ranks: int) -> None:
    """Counts only what is certain: weights, gradients, and the least that the optimizer keeps."""
    parameters = outline(config.model, vocab_size).parameter_count
    state = 4 / ranks if config.optim.name != "sgd" else 0
    needed = parameters * (8 + state)
    if needed > capacity(device):
        raise UserError(
            f"training a model of {parameters:,} parameters needs over {needed / 1e9:,.1f} GB on each rank, and "
            f"{device} has {capacity(device) / 1e9:,.1f}; lower model.dim, model.ffn_dim or model.layers"
        )


def most_parameters(device: torch.device, sharers: int) -> int:
    """Of a model that hvdlm chooses. It leaves half of the memory to the passes."""
    return capacity(device) // sharers // (2 * (_HELD + _TO_COME))


def fit_passes(backprop: Backprop, config: TrainConfig, fraction: float, sharers: int) -> None:
    """Lower its cap until a pass fits. `fraction` is this rank's part of a step, and `sharers` use its device.

    The trials are eager, and compiled passes need less.
    """
    model = backprop.model
    is_auto, on_gpu = config.micro_batch_tokens == "auto", model.device.type == "cuda"
    share = math.ceil(config.batch_tokens * fraction)
    if not (is_auto or on_gpu):
        if not config.pass_cap and share > LARGEST_ON_CPU:
            backprop.cap = LARGEST_ON_CPU
        return
    size = wanted = min(share, config.pass_cap or share)
    if on_gpu:
        while size > _FEWEST and not _fits(backprop, size):
            size = size * 3 // 4
        torch.cuda.reset_peak_memory_stats(model.device)
    else:  # a host that runs out kills instead of refusing, so it is not tried
        room = 0.7 * capacity(model.device) / sharers - (_HELD + 2 * _TO_COME) * model.parameter_count
        size = max(_FEWEST, min(size, int(room / _bytes_per_token(backprop))))
    if size < wanted:
        tell = log.info if is_auto else log.warning
        tell("a pass of %d tokens does not fit the memory, so it takes %d; the result stays the same", wanted, size)
        backprop.cap = size


def _fits(backprop: Backprop, tokens: int) -> bool:
    model = backprop.model
    spare = _TO_COME * model.parameter_count + capacity(model.device) // 20
    try:
        _ballast = torch.empty(spare, dtype=torch.uint8, device=model.device)
        backprop.trial(tokens)
    except torch.OutOfMemoryError:
        return False
    return True


def _bytes_per_token(backprop: Backprop) -> float:
    """Twice what the backward pass keeps, for the gradients and temporaries beside it."""
    weights = {weight.untyped_storage().data_ptr() for weight in backprop.model.parameters()}
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backprop.trial(_SAMPLE)
    return 2 * sum(kept.values()) / _SAMPLE
