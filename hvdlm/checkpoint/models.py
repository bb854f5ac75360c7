"""From checkpoints to models, and to an average of several."""

from collections.abc import Sequence
from pathlib import Path

from hvdlm import files
from hvdlm.checkpoint import format, store
from hvdlm.checkpoint.format import WEIGHTS, Checkpoint, Contents
from hvdlm.errors import UserError
from hvdlm.model.transformer import Transformer, outline


def load_model(checkpoint: Checkpoint) -> Transformer:
    model = outline(checkpoint.config.model, checkpoint.vocab_size)
    # Copied, since safetensors maps the file, and a running job may prune it.
    model.load_state_dict({name: w.clone() for name, w in checkpoint.tensors(WEIGHTS).items()}, assign=True)
    return model.eval()


def average(models: Sequence[str], output: Path) -> list[Checkpoint]:
    checkpoints = [store.find(model) for model in models]
    first, tokenizer = checkpoints[0], checkpoints[0].tokenizer()
    for other in checkpoints[1:]:
        if difference := other.config.model.shape_difference(first.config.model):
            raise UserError(f"{other.path} differs from {first.path}: {difference}; average checkpoints of one run")
        if other.tokenizer().fingerprint != tokenizer.fingerprint:
            raise UserError(f"{other.path} and {first.path} have different tokenizers; average checkpoints of one run")
    files.prepare_output(output)
    total = {name: weight.clone() for name, weight in first.tensors(WEIGHTS).items()}
    for other in checkpoints[1:]:
        for name, weight in other.tensors(WEIGHTS).items():
            total[name] += weight
    weights = {name: weight.div_(len(checkpoints)) for name, weight in total.items()}
    format.write(output, Contents(first.config, tokenizer, weights, max(c.step for c in checkpoints)))
    return checkpoints
