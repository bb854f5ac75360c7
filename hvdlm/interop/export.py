"""A directory that stock transformers loads as Llama or Qwen3, with no code of ours."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdlm import files
from hvdlm.checkpoint.format import WEIGHTS, Checkpoint, write_tensors
from hvdlm.config import ModelConfig
from hvdlm.errors import UserError
from hvdlm.text import conversion
from hvdlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NEEDED = {"norm": "rms", "position": "rotary", "activation": "swiglu", "bias": False}


def export_hf(checkpoint: Checkpoint, output: Path) -> None:
    config, tokenizer = checkpoint.config.model, checkpoint.tokenizer()
    for name, value in {**_NEEDED, "embed_dim": config.embed_dim and config.dim}.items():
        if getattr(config, name) != value:
            raise UserError(
                f"no stock transformers class has model.{name}={getattr(config, name)}; use this model through "
                "hvdlm.load, or train one that leaves that key at its default"
            )
    if not config.qk_norm and config.dim % config.heads:
        raise UserError("transformers' Llama needs model.heads to divide model.dim; use this model through hvdlm.load")
    converted = conversion.to_huggingface(tokenizer)
    if text := conversion.first_difference(tokenizer, converted):
        log.warning("the exported tokenizer splits some text differently, such as %r; scores will differ there", text)
    files.prepare_output(output)
    with files.atomic(output) as folder:
        folder.mkdir()
        (folder / "tokenizer.json").write_text(converted.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(_tokenizer_config(config, tokenizer), indent=1))
        (folder / "config.json").write_text(json.dumps(_model_config(config, tokenizer), indent=1))
        write_tensors(folder / WEIGHTS, _weights(checkpoint.tensors(WEIGHTS), config))


def _model_config(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    family = "Qwen3" if config.qk_norm else "Llama"
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": tokenizer.ids.size,
        "hidden_size": config.dim,
        "intermediate_size": config.ffn_dim,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_width,
        "hidden_act": "silu",
        "max_position_embeddings": config.max_len,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": config.tie_embeddings,
        "bos_token_id": tokenizer.ids.bos,
        "eos_token_id": tokenizer.ids.eos,
        "torch_dtype": "float32",
    }


def _tokenizer_config(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    ids = {"bos": tokenizer.ids.bos, "eos": tokenizer.ids.eos, "pad": tokenizer.ids.eos, "unk": tokenizer.ids.unk}
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # LlamaTokenizer would replace the pre-tokenizer
        "model_max_length": config.max_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.pieces[i] for role, i in ids.items() if i is not None},
    }


def _weights(ours: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    # We rotate adjacent pairs of a head's channels, and transformers pairs its two halves.
    head = torch.arange(config.head_width).view(-1, 2).T.flatten()
    theirs = {"model.embed_tokens": ours["embedding.weight"], "model.norm": ours["norm.weight"]}
    if not config.tie_embeddings:
        theirs["lm_head"] = ours["output"]
    for layer in range(config.layers):
        block = {name.split(".")[2]: weight for name, weight in ours.items() if name.startswith(f"blocks.{layer}.")}
        by_head = block["qkv"].unflatten(0, (-1, config.head_width))
        q, k, v = by_head.split([config.heads, config.key_heads, config.key_heads])
        gate, up = block["up"].chunk(2)
        named = {
            "input_layernorm": block["attention_norm"],
            "self_attn.q_proj": q[:, head].flatten(0, 1),
            "self_attn.k_proj": k[:, head].flatten(0, 1),
            "self_attn.v_proj": v.flatten(0, 1),
            "self_attn.o_proj": block["out"],
            "post_attention_layernorm": block["ffn_norm"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": block["down"],
            **{f"self_attn.{name}": block[name][head] for name in ("q_norm", "k_norm") if config.qk_norm},
        }
        theirs.update({f"model.layers.{layer}.{name}": weight for name, weight in named.items()})
    return {f"{name}.weight": weight.clone() for name, weight in theirs.items()}
