"""From checkpoints to models, and to an average of several."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdlm.checkpoint import format, lineage
from hvdlm.checkpoint.format import BASE, WEIGHTS, Checkpoint, Contents, InMemory
from hvdlm.checkpoint.tensors import LazyTensors
from hvdlm.checkpoint.unfinished import find_and_warn
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Output
from hvdlm.config.schema import Config, LoraConfig
from hvdlm.data.order import derive
from hvdlm.model.lora import adapter_names, add_adapters
from hvdlm.model.transformer import Block, Transformer, blank_model, place

#: Matrices from different random starts have a cosine near 0, and fine-tunings of one model a cosine near 1.
_RELATED = 0.7
_CPU = torch.device("cpu")


def stored_weights(source: Checkpoint | InMemory) -> LazyTensors:
    """With adapters, those and the frozen base."""
    return LazyTensors.of(
        *(source.tensors(name) for name in ([BASE, WEIGHTS] if source.config.lora.rank else [WEIGHTS]))
    )


def merged_weights(source: Checkpoint | InMemory) -> LazyTensors:
    """The same model without adapters. If it had any, it is in float32."""
    lora = source.config.lora
    if not lora.rank:
        return stored_weights(source)
    stored = stored_weights(source)
    adapters = {name for weight in stored for name in adapter_names(weight)}
    outlines = {
        name: outline.float() if outline.is_floating_point() else outline
        for name, outline in stored.outlines.items()
        if name not in adapters
    }

    def merged(name: str) -> Tensor:
        a, b = adapter_names(name)
        return stored[name].float().addmm(stored[b], stored[a], alpha=lora.scale) if a in stored else stored[name]

    return LazyTensors(outlines, merged)


def without_adapters(config: Config) -> Config:
    return config.model_copy(update={"lora": LoraConfig()})


def load_model(checkpoint: Checkpoint, block: type[Block] = Block, device: torch.device = _CPU) -> Transformer:
    weights = stored_weights(checkpoint)
    return model_of(checkpoint.config, checkpoint.vocab_size, weights, str(checkpoint.path), block, device)


def model_of(
    config: Config,
    vocab_size: int,
    weights: LazyTensors,
    source: str,
    block: type[Block] = Block,
    device: torch.device = _CPU,
) -> Transformer:
    """For evaluation. Weights in 16 bits stay so, and are frozen."""
    model = add_adapters(blank_model(config.model, vocab_size, derive("weights", config.seed), block), config.lora)
    if weights.dtype != torch.float32:
        model.requires_grad_(False).to(weights.dtype)
    require_fit(model, weights.outlines, source)
    fill(place(model, device), weights.items())
    return model.eval()


def require_fit(model: nn.Module, weights: Mapping[str, Tensor], source: str, may_add: bool = False) -> None:
    """With `may_add`, the model may have further weights."""
    ours = {name: tensor.shape for name, tensor in model.state_dict().items()}
    theirs = {name: tensor.shape for name, tensor in weights.items()}
    names = theirs.keys() if may_add else theirs.keys() | ours.keys()
    if misfits := [name for name in names if ours.get(name) != theirs.get(name)]:
        raise UserError(f"{source} and the model differ in {min(misfits)}; give the block that it was trained with")


def fill(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    places = model.state_dict()
    for name, weight in weights:
        places[name].copy_(weight)


def _are_related(first: Checkpoint, other: Checkpoint) -> bool:
    """Whether they have a common ancestor. Imports and averages have no run to say so, but their weights show it."""
    run_id = first.run_summary.get("id")
    if run_id and run_id == other.run_summary.get("id"):
        return True
    ours, theirs = (merged_weights(checkpoint).to(torch.float32) for checkpoint in (first, other))
    matrices = [name for name, outline in ours.outlines.items() if outline.dim() == 2]
    cosines = [float(F.cosine_similarity(ours[name].flatten(), theirs[name].flatten(), dim=0)) for name in matrices]
    return statistics.median(cosines) > _RELATED


def average(models: Sequence[str], output: Output) -> list[Checkpoint]:
    checkpoints = [find_and_warn(model) for model in models]
    first, tokenizer = checkpoints[0], checkpoints[0].tokenizer()
    for other in checkpoints[1:]:
        if difference := other.config.model.shape_difference(first.config.model):
            raise UserError(f"{other.path} differs from {first.path}: {difference}; average checkpoints of one run")
        if other.tokenizer().fingerprint != tokenizer.fingerprint:
            raise UserError(f"{other.path} and {first.path} have different tokenizers; average checkpoints of one run")
        if not _are_related(first, other):
            raise UserError(
                f"{other.path} and {first.path} have no common ancestor that their weights still resemble, so their "
                "average would be far worse than either; average checkpoints of one run, or fine-tunings of one "
                "model. To combine other models, give them to hvdlm-mix"
            )
        tokenizer = tokenizer.in_form(tokenizer.form.joined(other.tokenizer().form))
    each = [merged_weights(checkpoint) for checkpoint in checkpoints]
    outlines = {name: _mean([outline]) for name, outline in each[0].outlines.items()}
    lazy = LazyTensors(outlines, lambda name: _mean([theirs[name] for theirs in each]))
    weights = dict(lazy) if first.config.model.block else lazy  # only such a block has tensors of other types
    step = max(checkpoint.step for checkpoint in checkpoints)
    parts = [ancestor for checkpoint in checkpoints for ancestor in lineage.through(checkpoint, "part")]
    format.write(output, Contents(without_adapters(first.config), tokenizer, weights, step, parts=parts))
    return checkpoints


def copy_weights(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint that needs nothing else. It has no training state, and any adapters are merged."""
    parts = lineage.through(checkpoint, "part") if checkpoint.run_summary else checkpoint.parts
    config, weights = without_adapters(checkpoint.config), merged_weights(checkpoint)
    format.write(path, Contents(config, checkpoint.tokenizer(), weights, checkpoint.step, parts=parts))


def _mean(tensors: Sequence[Tensor]) -> Tensor:
    """Of floats, in float32. A block of the user's own may also hold integers."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32) if tensors[0].is_floating_point() else tensors[0].dtype
    total = tensors[0].to(dtype, copy=True)
    for tensor in tensors[1:]:
        total += tensor
    return (total / len(tensors)).to(dtype)
