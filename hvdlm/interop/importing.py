"""Converting a Hugging Face model to an ordinary checkpoint."""

import re
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hvdlm import overrides
from hvdlm.checkpoint import format
from hvdlm.errors import UserError
from hvdlm.interop import original, reference, settings
from hvdlm.interop.hub import ModelFiles
from hvdlm.interop.imported_tokenizer import imported_tokenizer, load_theirs
from hvdlm.interop.weights import EMBEDDING, HEAD, parts
from hvdlm.model.transformer import Transformer, outline
from hvdlm.outputs import Output
from hvdlm.text.normalizing import Normalizer
from hvdlm.text.tokenizer import Specials, Tokenizer

_SMALL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *(original.HEADER, original.DATA),
)
#: What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to the names of weights.
_WRAPPERS = re.compile(r"\b(?:_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def import_hf(name: str, output: Output, specials: Specials, normalizer: Normalizer) -> tuple[Transformer, Tokenizer]:
    source = ModelFiles(name)
    source.fetch(*_SMALL_FILES)
    settings.require_known(source.read_json("config.json"), name)
    theirs = reference.load("AutoConfig", source.folder, name).to_dict()
    shape = settings.from_theirs(theirs, name)
    their_tokenizer = load_theirs(source)
    tokenizer = imported_tokenizer(source, their_tokenizer, theirs["vocab_size"], specials)
    with ExitStack() as stack:
        stored = _StoredWeights(source.weight_files(), stack)
        config = overrides.build({**shape, "model.tie_embeddings": theirs["tie_word_embeddings"] and stored.can_tie()})
        config.check()
        model = outline(config.model, tokenizer.ids.size).eval()
        _fill(model, stored, name)

    their_model = reference.load_model(source.folder, name, key_mapping=stored.renamed or None)
    ids = tokenizer.ids
    sentences = [[ids.bos, *reference.their_ids(their_tokenizer, text), ids.eos] for text in reference.SENTENCES]
    reference.require_same_scores(model, tokenizer, their_model, sentences, name)

    tokenizer = tokenizer.normalizing(Normalizer.of([*tokenizer.normalizer.steps, *normalizer.steps]))
    format.write(output, format.Contents(config, tokenizer, model.state_dict()))
    return model, tokenizer


class _StoredWeights:
    """The stored tensors, by their names without wrapper prefixes. Each is read on demand."""

    def __init__(self, paths: list[Path], stack: ExitStack) -> None:
        self.places = {}
        for path in paths:
            try:
                file = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise UserError(f"{path} is truncated or damaged ({error}); fetch it again") from error
            self.places.update({_WRAPPERS.sub("", name): (file, name) for name in list(file.keys())})
        #: For transformers, which does not know the wrappers' names.
        self.renamed = {f"^{re.escape(name)}$": plain for plain, (_, name) in self.places.items() if name != plain}

    def get(self, name: str) -> Tensor | None:
        if name not in self.places:
            return None
        file, stored_name = self.places[name]
        return file.get_tensor(stored_name).float()

    def can_tie(self) -> bool:
        """As in transformers, a head that differs from the embedding is kept, whatever the config says."""
        head, embedding = self.get(HEAD), self.get(EMBEDDING)
        return head is None or embedding is None or torch.equal(head, embedding)


def _fill(model: Transformer, stored: _StoredWeights, source_name: str) -> None:
    weights = {}
    unused = {name for name in stored.places if name != HEAD and not name.endswith("inv_freq")}
    for name, shaped in model.named_parameters():
        weights[name] = torch.empty(shaped.shape)
        for part in parts(name, len(shaped), model.config):
            tensor = stored.get(part.name)
            if tensor is None and part.name == EMBEDDING and model.config.tie_embeddings:
                tensor = stored.get(HEAD)
            if tensor is None:
                raise UserError(
                    f"{source_name} has no {part.name} among its weights, whose names are like "
                    f"{min(stored.places, default='nothing')}; save the whole language model with save_pretrained"
                )
            if tensor.shape != (len(part.rows), *shaped.shape[1:]):
                raise UserError(f"the {part.name} of {source_name} does not fit its config.json; fetch both again")
            weights[name][part.rows] = tensor
            unused.discard(part.name)
    if unused:
        raise UserError(
            f"{source_name} has weights that hvdlm would ignore, such as {min(unused)}; choose another model"
        )
    model.load_state_dict(weights, assign=True)
