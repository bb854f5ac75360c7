"""What fits a device: the model at all, and how many tokens in one pass."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

import torch

from hvdlm.assembly.footprint import Footprint, Weights, footprint
from hvdlm.checkpoint.format import Checkpoint
from hvdlm.checkpoint.models import stored_weights
from hvdlm.cluster.connect import Cluster
from hvdlm.cluster.cores import memory_limit
from hvdlm.cluster.hosts import return_freed_memory
from hvdlm.common.errors import UserError
from hvdlm.config.schema import Config
from hvdlm.optim.optimizer import Optimizer
from hvdlm.sync.base import Sync
from hvdlm.training.backprop import Backprop
from hvdlm.training.loader import StepLoader
from hvdlm.training.mixed_precision import Precision

log = logging.getLogger(__name__)

#: In smaller passes, a GPU spends its time on reading the weights.
_FEWEST = {"cuda": 256, "cpu": 16}
USEFUL_PASS = 512
#: CUDA with its libraries, or a process in which torch has trained.
_OUTSIDE_TORCH = {"cuda": 1 << 30, "cpu": 420_000_000}
#: The share of the memory that a chosen pass leaves for fragments, other lengths and evaluation. A host that runs out
#: kills instead of refusing, so a pass cannot be tried there.
_SPARE = {"cuda": 0.05, "cpu": 0.4}
#: Whole weights may take this share of the memory before `auto` shards them.
_WHOLE_WEIGHTS = 0.95
#: The dump chooses no more.
_USUAL_VOCABULARY = 32_000
#: By default. A pass of twice the size is about 1% faster there, and takes far more memory.
LARGEST_ON_CPU = 2048


def capacity(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else memory_limit()


def shards_weights(
    config: Config, vocab_size: int, precision: Precision, teachers: Iterable[Checkpoint], cluster: Cluster
) -> bool:
    """All ranks call it, and get the same answer."""
    comm, device = cluster.comm, cluster.device
    room = capacity(device) / cluster.ranks_on_device - beside_the_model(teachers, device)
    wanted = wants_sharding(config, vocab_size, comm.size, precision.dtype, device, room)
    votes = comm.gather_json(wanted, "sharding")
    if not any(votes):
        return False
    with comm.together():
        if not import_module("hvdlm.sync.fsdp").IS_SUPPORTED:
            raise UserError(
                f"sharded weights need torch 2.13 or later, and this is {torch.__version__}; upgrade it, or set "
                "sync.shard_weights=false"
            )
    return True


def beside_the_model(teachers: Iterable[Checkpoint], device: torch.device) -> int:
    """The bytes that the teachers take, and the libraries."""
    weights = [weight for teacher in teachers for weight in stored_weights(teacher).outlines.values()]
    return sum(weight.nbytes for weight in weights) + _OUTSIDE_TORCH[device.type]


def wants_sharding(
    config: Config, vocab_size: int, ranks: int, dtype: torch.dtype, device: torch.device, room: float
) -> bool:
    """`auto` shards the weights if whole ones would leave no `room` for a useful pass."""
    setting = config.sync.shard_weights
    if ranks == 1 or setting != "auto":
        return ranks > 1 and setting is True
    if config.obstacle_to_sharding or config.sync.shard_optimizer is False:
        return False
    tokens = min(USEFUL_PASS, math.ceil(config.train.batch_tokens / ranks), config.train.pass_cap or USEFUL_PASS)
    whole, sharded = (footprint(config, vocab_size, ranks, way, dtype, device) for way in (False, True))
    needed = whole.with_pass(tokens)
    return needed > _WHOLE_WEIGHTS * room and sharded.with_pass(tokens) < needed


def avoid_fragments(config: Config, vocab_size: int, ranks: int, device: torch.device) -> None:
    """For sharded weights on a CPU. Activations would settle in the holes that gathered blocks leave in the heap.

    The heap would then grow by the whole model. Avoiding that costs page faults, so it is not done for a small one.
    """
    whole = footprint(config, vocab_size, 1, False, torch.float32, device)
    tokens = min(config.train.batch_tokens / ranks, config.train.pass_cap or LARGEST_ON_CPU)
    if device.type == "cpu" and whole.state > tokens * whole.per_token / 2:
        return_freed_memory()


def require_room(config: Config, vocab_size: int, cluster: Cluster, sharded: bool) -> None:
    """Counts only what is certain: the weights, the gradients, the optimizer's state and one checkpoint's copy."""
    device, ranks, sharers = cluster.device, cluster.comm.size, cluster.ranks_on_device
    needs = footprint(config, vocab_size, ranks, sharded, torch.float32, device)
    if (needed := sharers * needs.state + needs.copies) > capacity(device):
        parameters = Weights.of(config, vocab_size).count
        where = f"for the {sharers} ranks of one device" if sharers > 1 else "on each rank"
        raise UserError(
            f"training a model of {parameters:,} parameters needs over {needed / 1e9:,.1f} GB {where}, and "
            f"{device} has {capacity(device) / 1e9:,.1f}; {_remedies(config, vocab_size, device, ranks, sharded)}"
        )


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def holding_state(
    config: Config, vocab_size: int, device: torch.device, ranks: int, sharded: bool = False
) -> Iterator[None]:
    """For work whose memory does not depend on the size of a pass."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        what = "the weights, the gradients, and the state of the optimizer and of syncing"
        what = f"the teachers, {what}" if config.train.teacher else what
        remedies = _remedies(config, vocab_size, device, ranks, sharded)
        raise UserError(f"out of memory: {what} do not fit {_named(device)}; {remedies}") from error


@contextmanager
def explaining_memory(config: Config, vocab_size: int, device: torch.device, ranks: int) -> Iterator[None]:
    """Around a whole run. Smaller passes are the remedy, unless the vocabulary is the cause."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        needs = footprint(config, vocab_size, ranks, config.sync.shard_weights is True, torch.float32, device)
        if remedy := vocabulary_remedy(config, vocab_size, needs, usual_pass(config, ranks, device)):
            raise UserError(f"out of memory: {remedy}; or lower model.dim") from error
        raise UserError(
            "out of memory; set train.micro_batch_tokens=auto, or a lower number than now (the result stays the "
            "same), or train.activation_checkpointing=true, and run the same command again"
        ) from error


def usual_pass(config: Config, ranks: int, device: torch.device) -> int:
    """The tokens of a rank's pass, where memory is plentiful."""
    train, share = config.train, math.ceil(config.train.batch_tokens / ranks)
    is_limited = device.type == "cpu" and train.micro_batch_tokens is None
    return min(share, LARGEST_ON_CPU if is_limited else train.pass_cap or share)


def largest_pass(needs: Footprint, wanted: int, room: float, device: torch.device) -> tuple[int, bool]:
    """By arithmetic: the tokens of a pass that is left to hvdlm, and whether even those fit the `room`."""
    sizes = _passes_to_try(wanted, device)
    fitting = [size for size in sizes if needs.with_pass(size) <= (1 - _SPARE[device.type]) * room]
    return max(fitting, default=sizes[-1]), bool(fitting)


def fit_passes(
    config: Config, backprop: Backprop, optimizer: Optimizer, sync: Sync, loader: StepLoader, sharers: int
) -> None:
    """Lower the cap of `backprop` until a pass fits beside all state. So many `sharers` use this rank's device.

    The trials are eager, and compiled passes need less.
    """
    train, device, sharded = config.train, sync.device, sync.parameters.are_sharded
    share = math.ceil(train.batch_tokens * loader.balance.fraction(0))
    wanted = min(share, train.pass_cap or share)
    if sharded and device.type == "cpu":
        backprop.trial(1)  # torch makes its buffers in the first pass, and an evaluation's would not serve training
    if device.type == "cuda":
        longest = min(config.model.max_len, max(config.data.context, *(c.longest for c in loader.corpora.train)))
        _require_room_on_gpu(config, backprop, optimizer, sync, longest)
        size = _largest_on_gpu(config, backprop, sync, wanted)
    elif train.micro_batch_tokens == "auto":
        needs = footprint(config, backprop.model.vocab_size, sync.comm.size, sharded, backprop.precision.dtype, device)
        size, _ = largest_pass(needs, wanted, capacity(device) / sharers - _OUTSIDE_TORCH["cpu"], device)
    else:
        if not train.pass_cap and share > LARGEST_ON_CPU:
            backprop.cap = LARGEST_ON_CPU
        return
    backprop.known_to_fit = size
    if size < wanted:
        log.info("A pass of %d tokens does not fit the memory, so it takes %d; the result stays the same", wanted, size)
        backprop.cap = size


def _require_room_on_gpu(config: Config, backprop: Backprop, optimizer: Optimizer, sync: Sync, longest: int) -> None:
    """These small trials come first, so that CUDA's libraries get their own memory before torch has taken it all."""
    device, ranks, sharded = sync.device, sync.comm.size, sync.parameters.are_sharded
    between_passes = sync.buffers.between_passes + backprop.cast_bytes
    with holding_state(config, backprop.model.vocab_size, device, ranks, sharded), _reserved(between_passes, device):
        optimizer.trial()
    if not _fits(backprop, sync, longest, spare=0, longest=longest):  # a sentence is never divided among passes
        remedies = _remedies_for_a_pass(config, backprop, sync)
        if longest > _FEWEST["cuda"]:
            remedies = f"lower {'data.context' if longest == config.data.context else 'model.max_len'}; or {remedies}"
        cause = f"beside the model's state, not even the longest sequence of {longest} tokens fits {_named(device)}"
        raise UserError(f"{cause}; {remedies}")


def _passes_to_try(wanted: int, device: torch.device) -> list[int]:
    """In tokens, from `wanted` down to the fewest that suit the device."""
    sizes, fewest = [wanted], _FEWEST[device.type]
    while sizes[-1] > fewest:
        sizes.append(max(fewest, sizes[-1] * 3 // 4))
    return sizes


def _largest_on_gpu(config: Config, backprop: Backprop, sync: Sync, wanted: int) -> int:
    device, given, sizes = sync.device, config.train.pass_cap, _passes_to_try(wanted, sync.device)
    if given and _fits(backprop, sync, wanted, spare=0):
        return wanted
    size = next((size for size in sizes if _fits(backprop, sync, size, _SPARE["cuda"])), None)
    if size is None:
        cause = f"beside the model's state, not even a pass of {sizes[-1]} tokens fits {_named(device)}"
        raise UserError(f"{cause}; {_remedies_for_a_pass(config, backprop, sync)}")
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


@contextmanager
def _reserved(size: int, device: torch.device) -> Iterator[None]:
    ballast = torch.empty(size, dtype=torch.uint8, device=device)
    try:
        yield
    finally:
        del ballast


def _named(device: torch.device) -> str:
    return f"the {capacity(device) / 1e9:,.0f} GB of {device}"


def _remedies_for_a_pass(config: Config, backprop: Backprop, sync: Sync) -> str:
    vocab_size, ranks, sharded = backprop.model.vocab_size, sync.comm.size, sync.parameters.are_sharded
    recomputing = [] if config.train.activation_checkpointing else ["set train.activation_checkpointing=true"]
    return _remedies(config, vocab_size, sync.device, ranks, sharded, recomputing)


def _remedies(
    config: Config, vocab_size: int, device: torch.device, ranks: int, sharded: bool, first: Sequence[str] = ()
) -> str:
    needs = footprint(config, vocab_size, ranks, sharded, torch.float32, device)
    if remedy := vocabulary_remedy(config, vocab_size, needs, usual_pass(config, ranks, device)):
        return f"{remedy}; or lower model.dim"
    sync, remedies = config.sync, list(first)
    if config.init_from and not config.lora.rank:
        remedies.append("start a new run with lora.rank=16, which trains only adapters")
    if ranks > 1 and not sharded and not config.obstacle_to_sharding:
        remedies.append("set sync.shard_weights=true")
    if ranks > 1 and sync.is_local_sgd:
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


def vocabulary_remedy(config: Config, vocab_size: int, needs: Footprint, tokens: int) -> str | None:
    """None unless the vocabulary takes most of the memory, and is the user's to choose."""
    size, total = needs.for_vocabulary(tokens), needs.with_pass(tokens)
    if config.init_from or vocab_size <= _USUAL_VOCABULARY or 2 * size < total:
        return None
    return (
        f"the vocabulary of {vocab_size:,} ids takes {size / 1e9:,.1f} of the {total / 1e9:,.1f} GB that a rank needs, "
        "so dump the corpus again with subword pieces or a lower --vocab-size"
    )
