"""What fits a device: the model at all, and how many tokens in one pass."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module

import torch
from torch import Tensor, nn

from hvdlm.checkpoint.format import Checkpoint
from hvdlm.checkpoint.models import stored_weights
from hvdlm.cluster.connect import Cluster
from hvdlm.cluster.cores import memory_limit
from hvdlm.cluster.hosts import return_freed_memory
from hvdlm.config import Config
from hvdlm.errors import UserError
from hvdlm.model.transformer import outline
from hvdlm.optim.optimizer import Optimizer
from hvdlm.sync.base import Sync
from hvdlm.sync.choice import sync_bytes_per_weight
from hvdlm.training.arithmetic import Arithmetic
from hvdlm.training.backprop import Backprop
from hvdlm.training.feed import Feed
from hvdlm.training.footprint import footprint

log = logging.getLogger(__name__)

#: Bytes per parameter: the weights and gradients, and the most that an optimizer adds.
_WEIGHT_AND_GRADIENT, _MOST_STATE = 8, 8
#: A checkpoint's copy of the weights and the optimizer's state, which shares a CPU's memory with them.
_WHILE_SAVING = 12
#: A moving average. A CPU holds that twice more, in a checkpoint's copy and while it is evaluated.
_AVERAGE, _AVERAGE_ON_CPU = 4, 12
_SAMPLE = 256  # tokens
#: In smaller passes, a GPU spends its time on reading the weights.
_FEWEST_ON_GPU, _FEWEST_ON_CPU = 256, 16
_USEFUL_PASS = 512
_OUTSIDE_TORCH = 1 << 30
#: The share of a GPU's memory that a chosen pass leaves for fragments, other lengths and evaluation.
SPARE = 0.05
#: By default. A larger pass only takes more memory there.
LARGEST_ON_CPU = 4096


def capacity(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else memory_limit()


def shards_weights(
    config: Config, vocab_size: int, arithmetic: Arithmetic, teachers: Iterable[Checkpoint], cluster: Cluster
) -> bool:
    """All ranks call it, and get the same answer."""
    comm, device = cluster.comm, cluster.device
    room = capacity(device) / cluster.ranks_on_device - beside_the_model(teachers, device)
    wanted = wants_sharding(config, vocab_size, comm.size, arithmetic.dtype, device, room)
    if not any(comm.gather_json(wanted, "sharding")):
        return False
    with comm.together():
        if not import_module("hvdlm.sync.fsdp").IS_SUPPORTED:
            raise UserError(
                f"sharded weights need torch 2.13 or later, and this is {torch.__version__}; upgrade it, or set "
                "sync.shard_weights=false"
            )
    return True


def beside_the_model(teachers: Iterable[Checkpoint], device: torch.device) -> int:
    """The bytes that the teachers take, and CUDA with its libraries."""
    weights = [weight for teacher in teachers for weight in stored_weights(teacher).outlines.values()]
    return sum(weight.nbytes for weight in weights) + (_OUTSIDE_TORCH if device.type == "cuda" else 0)


def wants_sharding(
    config: Config, vocab_size: int, ranks: int, dtype: torch.dtype, device: torch.device, room: float
) -> bool:
    """`auto` shards the weights if whole ones would leave no `room` for a useful pass."""
    setting = config.sync.shard_weights
    if ranks == 1 or setting != "auto":
        return ranks > 1 and setting is True
    if config.obstacle_to_sharding or config.sync.shard_optimizer is False:
        return False
    tokens = min(_USEFUL_PASS, math.ceil(config.train.batch_tokens / ranks), config.train.pass_cap or _USEFUL_PASS)
    whole, sharded = (footprint(config, vocab_size, ranks, way, dtype, device) for way in (False, True))
    saving = footprint(config, vocab_size, 1, False, dtype, device).state if device.type == "cpu" else 0
    needed = whole.with_pass(tokens) + (0 if config.lora.rank else saving)
    return needed > (1 - SPARE) * room and sharded.with_pass(tokens) < needed


def avoid_fragments(config: Config, vocab_size: int, ranks: int, device: torch.device) -> None:
    """For sharded weights on a CPU. Activations would settle in the holes that gathered blocks leave in the heap.

    The heap would then grow by the whole model. Avoiding that costs page faults, so it is not done for a small one.
    """
    whole = footprint(config, vocab_size, 1, False, torch.float32, device)
    tokens = min(config.train.batch_tokens / ranks, config.train.pass_cap or LARGEST_ON_CPU)
    if device.type == "cpu" and whole.state > tokens * whole.per_token / 2:
        return_freed_memory()


def require_room(config: Config, vocab_size: int, device: torch.device, ranks: int, sharded: bool) -> None:
    """Counts only what is certain: the weights, the gradients and the optimizer's state."""
    needed = footprint(config, vocab_size, ranks, sharded, torch.float32, device).state
    if needed > capacity(device):
        parameters = outline(config.model, vocab_size).parameter_count
        raise UserError(
            f"training a model of {parameters:,} parameters needs over {needed / 1e9:,.1f} GB on each rank, and "
            f"{device} has {capacity(device) / 1e9:,.1f}; {_remedies(config, ranks, sharded)}"
        )


def require_room_to_time(config: Config, vocab_size: int, device: torch.device) -> None:
    """For a plan or the doctor, which time one whole model."""
    parameters = outline(config.model, vocab_size).parameter_count
    if footprint(config, vocab_size, 1, False, torch.float32, device).state > capacity(device):
        raise UserError(
            f"a model of {parameters:,} parameters is too large to be timed on {device} alone; to see "
            "whether it fits your cards, run hvdlm-info with --plan --memory GB --ranks N"
        )


def most_parameters(config: Config, device: torch.device, sharers: int, ranks: int) -> int:
    """Of a model that hvdlm chooses. It leaves half of the memory to the passes."""
    per_weight = _WEIGHT_AND_GRADIENT + _MOST_STATE + _AVERAGE + sync_bytes_per_weight(config.sync, ranks)
    return int(capacity(device) / sharers / (2 * per_weight))


@contextmanager
def holding_state(config: Config, device: torch.device, ranks: int, sharded: bool = False) -> Iterator[None]:
    """For work whose memory does not depend on the size of a pass."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        what = "the weights, the gradients, and the state of the optimizer and of syncing"
        what = f"the teachers, {what}" if config.train.teacher else what
        raise UserError(f"{what} do not fit {_named(device)}; {_remedies(config, ranks, sharded)}") from error


def fit_passes(config: Config, backprop: Backprop, optimizer: Optimizer, sync: Sync, feed: Feed, sharers: int) -> None:
    """Lower the cap of `backprop` until a pass fits beside all state. So many `sharers` use this rank's device.

    The trials are eager, and compiled passes need less.
    """
    train = config.train
    share = math.ceil(train.batch_tokens * feed.balance.fraction(0))
    wanted = min(share, train.pass_cap or share)
    if sync.parameters.are_sharded and sync.device.type == "cpu":
        backprop.trial(1)  # torch makes its buffers in the first pass, and an evaluation's would not serve training
    if sync.device.type == "cuda":
        longest = min(config.model.max_len, max(config.data.context, *(c.longest for c in feed.corpora.train)))
        _require_room_on_gpu(config, backprop, optimizer, sync, longest)
        size = _largest_on_gpu(config, backprop, sync, wanted)
    elif train.micro_batch_tokens == "auto":  # a host that runs out kills instead of refusing, so it is not tried
        per_weight = _WEIGHT_AND_GRADIENT + _MOST_STATE + _WHILE_SAVING
        per_weight += _AVERAGE_ON_CPU if config.optim.average else 0
        per_weight += math.ceil(sync_bytes_per_weight(config.sync, sync.comm.size))
        frozen = sum(entry.tensor.nbytes for entry in sync.parameters.untrained())
        state = per_weight * backprop.model.trained_count / sync.parameters.shards + frozen
        room = 0.7 * capacity(sync.device) / sharers - state
        size = max(_FEWEST_ON_CPU, min(wanted, int(room / _bytes_per_token(backprop))))
    else:
        if not train.pass_cap and share > LARGEST_ON_CPU:
            backprop.cap = LARGEST_ON_CPU
        return
    if size < wanted:
        log.info("A pass of %d tokens does not fit the memory, so it takes %d; the result stays the same", wanted, size)
        backprop.cap = size


def _require_room_on_gpu(config: Config, backprop: Backprop, optimizer: Optimizer, sync: Sync, longest: int) -> None:
    """These small trials come first, so that CUDA's libraries get their own memory before torch has taken it all."""
    device, ranks, sharded = sync.device, sync.comm.size, sync.parameters.are_sharded
    between_passes = sync.buffers.between_passes + backprop.cast_bytes
    with holding_state(config, device, ranks, sharded), _reserved(between_passes, device):
        optimizer.trial()
    if not _fits(backprop, sync, longest, spare=0, longest=longest):  # a sentence is never divided among passes
        remedies = _remedies(config, ranks, sharded, for_a_pass=True)
        if longest > _FEWEST_ON_GPU:
            remedies = f"lower {'data.context' if longest == config.data.context else 'model.max_len'}; or {remedies}"
        cause = f"beside the model's state, not even the longest sequence of {longest} tokens fits {_named(device)}"
        raise UserError(f"{cause}; {remedies}")


def passes_to_try(wanted: int) -> list[int]:
    """In tokens, from `wanted` down to the fewest that suit a GPU."""
    sizes = [wanted]
    while sizes[-1] > _FEWEST_ON_GPU:
        sizes.append(max(_FEWEST_ON_GPU, sizes[-1] * 3 // 4))
    return sizes


def _largest_on_gpu(config: Config, backprop: Backprop, sync: Sync, wanted: int) -> int:
    device, given, sizes = sync.device, config.train.pass_cap, passes_to_try(wanted)
    if given and _fits(backprop, sync, wanted, spare=0):
        return wanted
    size = next((size for size in sizes if _fits(backprop, sync, size, SPARE)), None)
    if size is None:
        cause = f"beside the model's state, not even a pass of {sizes[-1]} tokens fits {_named(device)}"
        raise UserError(f"{cause}; {_remedies(config, sync.comm.size, sync.parameters.are_sharded, for_a_pass=True)}")
    if given and size < wanted:
        raise UserError(
            f"a pass of train.micro_batch_tokens={given} does not fit {_named(device)}, but one of {size} does; "
            "set train.micro_batch_tokens=auto, which leaves the result the same"
        )
    return size


def _fits(backprop: Backprop, sync: Sync, tokens: int, spare: float, longest: int = 64) -> bool:
    try:
        with _reserved(sync.buffers.beside_a_pass + int(spare * capacity(sync.device)), sync.device):
            backprop.trial(tokens, longest)
    except torch.OutOfMemoryError:
        return False
    return True


def forget_trials(device: torch.device) -> None:
    """Triton and NCCL need memory outside torch's cache, and the peak that is reported should be that of training."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


@contextmanager
def _reserved(size: int, device: torch.device) -> Iterator[None]:
    ballast = torch.empty(size, dtype=torch.uint8, device=device)
    try:
        yield
    finally:
        del ballast


def _named(device: torch.device) -> str:
    return f"the {capacity(device) / 1e9:,.0f} GB of {device}"


def _remedies(config: Config, ranks: int, sharded: bool, for_a_pass: bool = False) -> str:
    sync, remedies = config.sync, []
    if for_a_pass and not config.train.activation_checkpointing:
        remedies.append("set train.activation_checkpointing=true")
    if config.init_from and not config.lora.rank:
        remedies.append("start a new run with lora.rank=16, which trains only adapters")
    if ranks > 1 and not sharded and not config.obstacle_to_sharding:
        remedies.append("set sync.shard_weights=true")
    if ranks > 1 and sync.averages:
        remedies.append("set sync.reduce_type=grad, which keeps fewer copies of the weights")
    elif ranks > 1 and sync.grad_bits < 16:
        remedies.append("set sync.grad_bits=16, which allows a sharded optimizer")
    elif ranks > 1 and sync.shard_optimizer is False and not sharded:
        remedies.append("set sync.shard_optimizer=true")
    else:
        remedies.append("use more ranks, which divide the model's state among them")
    if config.optim.average:
        remedies.append("set optim.average=null")
    if config.optim.name == "adamw" and not config.lora.rank:
        remedies.append("start a new run with optim.name=muon, which has half the state")
    remedies.append("take a smaller model" if config.init_from else "lower model.dim, model.ffn_dim or model.layers")
    return "; or ".join(remedies)


def _bytes_per_token(backprop: Backprop) -> float:
    """Twice what the backward pass keeps, for the gradients and temporaries beside it."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backprop.trial(_SAMPLE)
    return 2 * sum(kept.values()) / _SAMPLE
