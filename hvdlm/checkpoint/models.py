"""From checkpoints to models, and to an average of several."""

import statistics
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdlm.checkpoint import format, store
from hvdlm.checkpoint.format import WEIGHTS, Checkpoint, Contents
from hvdlm.data.permutation import derive
from hvdlm.errors import UserError
from hvdlm.model.transformer import Block, Transformer, blank_model
from hvdlm.outputs import Output

#: Matrices from different random starts have a cosine near 0, and fine-tunings of one model a cosine near 1.
_RELATED = 0.7


def load_model(checkpoint: Checkpoint, block: type[Block] = Block) -> Transformer:
    config = checkpoint.config
    model = blank_model(config.model, checkpoint.vocab_size, derive("weights", config.seed), block, torch.device("cpu"))
    load_weights(model, checkpoint.tensors(WEIGHTS), str(checkpoint.path))
    return model.eval()


def load_weights(model: Transformer, weights: Mapping[str, Tensor], source: str, may_add: bool = False) -> None:
    """With `may_add`, the model may have further weights, which keep their values."""
    ours = {name: tensor.shape for name, tensor in model.state_dict().items()}
    theirs = {name: tensor.shape for name, tensor in weights.items()}
    names = theirs.keys() if may_add else theirs.keys() | ours.keys()
    if misfits := [name for name in names if ours.get(name) != theirs.get(name)]:
        raise UserError(f"{source} and the model differ in {min(misfits)}; give the block that it was trained with")
    model.load_state_dict(weights, strict=False)


def _are_related(first: Checkpoint, other: Checkpoint) -> bool:
    """Whether they have a common ancestor. Imports and averages have no run to say so, but their weights show it."""
    run_id = first.run_summary.get("id")
    if run_id and run_id == other.run_summary.get("id"):
        return True
    ours, theirs = first.tensors(WEIGHTS), other.tensors(WEIGHTS)
    matrices = [name for name, weight in ours.items() if weight.dim() == 2]
    cosines = [float(F.cosine_similarity(ours[name].flatten(), theirs[name].flatten(), dim=0)) for name in matrices]
    return statistics.median(cosines) > _RELATED


def average(models: Sequence[str], output: Output) -> list[Checkpoint]:
    checkpoints = [store.find(model) for model in models]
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
                "model. To combine other models, give them to hvdlm-rescore with --lm"
            )
        tokenizer = tokenizer.in_form(tokenizer.form.joined(other.tokenizer().form))
    total = {name: weight.clone() for name, weight in first.tensors(WEIGHTS).items()}
    for other in checkpoints[1:]:
        for name, weight in other.tensors(WEIGHTS).items():
            total[name] += weight
    weights = {name: (weight / len(checkpoints)).to(weight.dtype) for name, weight in total.items()}
    format.write(output, Contents(first.config, tokenizer, weights, max(c.step for c in checkpoints)))
    return checkpoints
