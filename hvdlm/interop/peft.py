"""Adapters as PEFT stores them. Where one of ours serves several of their matrices, each gets a copy of its `a`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hvdlm.config import LoraConfig, ModelConfig
from hvdlm.interop.weights import parts
from hvdlm.model.lora import adapter_names

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def settings(lora: LoraConfig) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": lora.base_name,
        "target_modules": _ADAPTED,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def weights(adapters: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    theirs = {}
    for layer in sorted({name.partition(".adapter.")[0] for name in adapters}):
        a, b = (adapters[name] for name in adapter_names(f"{layer}.weight"))
        for part in parts(f"{layer}.weight", len(b), config):
            module = f"base_model.model.{part.name.removesuffix('.weight')}"
            theirs[f"{module}.lora_A.weight"] = a.clone()
            theirs[f"{module}.lora_B.weight"] = b[part.rows]
    return theirs
