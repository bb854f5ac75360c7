"""A directory that stock transformers loads as Llama, Qwen2 or Qwen3, with no code of ours."""

import json
import logging
from typing import Any

from hvdlm.checkpoint.format import WEIGHTS, Checkpoint, write_tensors
from hvdlm.config import ModelConfig
from hvdlm.interop import settings
from hvdlm.interop.weights import parts
from hvdlm.outputs import Kind, Output
from hvdlm.text import conversion
from hvdlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

EXPORT = Kind.folder("an export of hvdlm's", "config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS)


def export_hf(checkpoint: Checkpoint, output: Output) -> None:
    config, tokenizer = checkpoint.config.model, checkpoint.tokenizer()
    ids = tokenizer.ids
    shape = {**settings.to_theirs(config), "vocab_size": ids.size, "bos_token_id": ids.bos, "eos_token_id": ids.eos}
    converted = conversion.to_huggingface(tokenizer)
    if text := conversion.first_difference(tokenizer, converted):
        log.warning("the exported tokenizer splits some text differently, such as %r; scores will differ there", text)
    with output.written() as folder:
        folder.mkdir()
        (folder / "tokenizer.json").write_text(converted.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(_tokenizer_config(config, tokenizer), indent=1))
        (folder / "config.json").write_text(json.dumps(shape, indent=1))
        ours = checkpoint.tensors(WEIGHTS).items()
        theirs = {part.name: weight[part.rows] for name, weight in ours for part in parts(name, len(weight), config)}
        write_tensors(folder / WEIGHTS, theirs)


def _tokenizer_config(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    # transformers would make a special token of an end such as `.`, and so split text otherwise.
    end = tokenizer.ids.bos if tokenizer.ends_with_text else tokenizer.ids.eos
    ids = {"bos": tokenizer.ids.bos, "eos": end, "pad": end, "unk": tokenizer.ids.unk}
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # LlamaTokenizer would replace the pre-tokenizer
        "model_max_length": config.max_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.pieces[i] for role, i in ids.items() if i is not None},
    }
