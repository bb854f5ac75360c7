"""From checkpoints to models, and to an average of several."""

import logging
from collections.abc import Sequence

from hvdlm.checkpoint import format, store
from hvdlm.checkpoint.format import WEIGHTS, Checkpoint, Contents
from hvdlm.errors import UserError
from hvdlm.model.transformer import Transformer, outline
from hvdlm.outputs import Output

log = logging.getLogger(__name__)


def load_model(checkpoint: Checkpoint) -> Transformer:
    model = outline(checkpoint.config.model, checkpoint.vocab_size)
    # Copied, since safetensors maps the file, and a running job may prune it.
    model.load_state_dict({name: w.clone() for name, w in checkpoint.tensors(WEIGHTS).items()}, assign=True)
    return model.eval()


def _origin(checkpoint: Checkpoint) -> object:
    """Its run's id. Older runs have none, and averages no run."""
    run, settings = checkpoint.run_summary, checkpoint.settings
    return run.get("id") or (settings["run_dir"], settings["seed"])


def average(models: Sequence[str], output: Output) -> list[Checkpoint]:
    checkpoints = [store.find(model) for model in models]
    first, tokenizer = checkpoints[0], checkpoints[0].tokenizer()
    for other in checkpoints[1:]:
        if difference := other.config.model.shape_difference(first.config.model):
            raise UserError(f"{other.path} differs from {first.path}: {difference}; average checkpoints of one run")
        if other.tokenizer().fingerprint != tokenizer.fingerprint:
            raise UserError(f"{other.path} and {first.path} have different tokenizers; average checkpoints of one run")
        if _origin(other) != _origin(first):
            log.warning("%s and %s are from different runs, whose average is rarely any good", other.path, first.path)
    total = {name: weight.clone() for name, weight in first.tensors(WEIGHTS).items()}
    for other in checkpoints[1:]:
        for name, weight in other.tensors(WEIGHTS).items():
            total[name] += weight
    weights = {name: weight.div_(len(checkpoints)) for name, weight in total.items()}
    format.write(output, Contents(first.config, tokenizer, weights, max(c.step for c in checkpoints)))
    return checkpoints
