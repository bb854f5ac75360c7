"""A directory that stock transformers loads as Llama, Qwen2 or Qwen3, with no code of ours."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdlm.checkpoint.format import WEIGHTS, Checkpoint, write_tensors
from hvdlm.checkpoint.models import load_model
from hvdlm.config import ModelConfig
from hvdlm.errors import UserError
from hvdlm.interop import original, reference, settings
from hvdlm.interop.weights import parts
from hvdlm.model.transformer import Transformer, require_block
from hvdlm.outputs import Kind, Output
from hvdlm.text import conversion
from hvdlm.text.huggingface import HuggingFace
from hvdlm.text.tokenizer import Tokenizer

EXPORT = Kind.folder(
    "an export of hvdlm's",
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *(WEIGHTS, original.HEADER, original.DATA),
)
_NAME = "the export"


def export_hf(checkpoint: Checkpoint, output: Output) -> None:
    config, tokenizer = checkpoint.config.model, checkpoint.tokenizer()
    require_block(config)
    families = settings.families(config)
    converted = conversion.to_huggingface(tokenizer)
    with output.written() as folder:
        folder.mkdir()
        (folder / "tokenizer.json").write_text(converted.to_str(), encoding="utf-8")
        _write_json(folder / "tokenizer_config.json", _tokenizer_config(config, tokenizer))
        if _chat(tokenizer):
            _write_json(folder / "generation_config.json", _generation_config(tokenizer))
        original.write(folder, tokenizer)
        family, their_tokenizer = _write_config(folder, config, tokenizer, families)
        model = load_model(checkpoint)
        write_tensors(folder / WEIGHTS, _their_weights(model, family))

        their_model = reference.load_model(folder, _NAME)
        sentences = [
            [*their_tokenizer(text).input_ids, their_model.config.eos_token_id] for text in reference.SENTENCES
        ]
        reference.require_same_scores(model, tokenizer, their_model, sentences, _NAME)


def _write_config(folder: Path, config: ModelConfig, tokenizer: Tokenizer, families: list[str]) -> tuple[str, Any]:
    """For the first family whose `AutoTokenizer` reads text as we do. Qwen2's insists on Qwen's own rules."""
    ids = tokenizer.ids
    symbols = {"bos_token_id": ids.bos, "eos_token_id": ids.eos}
    for family in families:
        shape = {**settings.to_theirs(config, family), "vocab_size": ids.size, **symbols}
        _write_json(folder / "config.json", shape)
        theirs = reference.load("AutoTokenizer", folder, _NAME)
        texts = reference.samples(tokenizer, theirs)
        differing = [text for text in texts if theirs(text).input_ids != [ids.bos, *tokenizer.encode(text)]]
        if not differing:
            return family, theirs
    raise UserError(
        f"transformers would split {differing[0]!r} otherwise than this model does, so nothing was written; "
        "use the model through hvdlm.load, or train one with the default tokenizer"
    )


def _their_weights(model: Transformer, family: str) -> dict[str, Tensor]:
    config, ours = model.config, model.state_dict()
    if config.attention_bias == "qkv" and family != "qwen2":  # the others have a bias on all four matrices, or on none
        ours.update({f"blocks.{layer}.out.bias": torch.zeros(config.dim) for layer in range(config.layers)})
    return {part.name: weight[part.rows] for name, weight in ours.items() for part in parts(name, len(weight), config)}


def _chat(tokenizer: Tokenizer) -> dict[str, Any]:
    return tokenizer.chat if isinstance(tokenizer, HuggingFace) else {}


def _special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    # transformers would make a special token of an end such as `.`, and so split text otherwise.
    end = tokenizer.ids.bos if tokenizer.ends_with_text else tokenizer.ids.eos
    ids = {"bos": tokenizer.ids.bos, "eos": end, "pad": end, "unk": tokenizer.ids.unk}
    ours = {f"{role}_token": tokenizer.pieces[i] for role, i in ids.items() if i is not None}
    of_chat = {key: piece for key, piece in _chat(tokenizer).get("tokens", {}).items() if piece in tokenizer.table}
    return {**ours, **of_chat}


def _tokenizer_config(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    template = _chat(tokenizer).get("template")
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # LlamaTokenizer would replace the pre-tokenizer
        "model_max_length": config.max_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **_special_tokens(tokenizer),
        **({"chat_template": template} if template else {}),
    }


def _generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """A chat model's own, so that `generate` stops at the end of a turn, and also at the end that we train."""
    generation = _chat(tokenizer)["generation"]
    given = generation.get("eos_token_id")
    ends = [tokenizer.table[_special_tokens(tokenizer)["eos_token"]], *(given if isinstance(given, list) else [given])]
    if not tokenizer.ends_with_text:
        ends.append(tokenizer.ids.eos)
    stops = [end for end in dict.fromkeys(ends) if end is not None]
    # With that key, transformers may make the settings anew from config.json.
    return {"bos_token_id": tokenizer.ids.bos, **generation, "eos_token_id": stops, "_from_model_config": False}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1))
