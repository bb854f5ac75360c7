"""Tiny models as transformers saves them."""

import tokenizers
import torch
import transformers

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
FAMILIES = {
    "smol": ("Llama", {"tie_word_embeddings": True, "rms_norm_eps": 1e-3}),
    "llama3": ("Llama", {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 64}}),
    "biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("Mistral", {"sliding_window": 64}),
    "ministral": ("Ministral", {"sliding_window": 64, "head_dim": 8}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
}
LINES = ["The value of a name", "Größe und Maß", "大小", ""]


def publish(name, text):
    """Writes the folder `hf`, in bf16. Returns the model in float32, and its tokenizer."""
    family, settings = FAMILIES[name]
    shape = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 320}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 131_072}
    config = getattr(transformers, f"{family}Config")(**shape, **heads, **settings, bos_token_id=0, eos_token_id=1)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data.normal_(1 if weight.dim() == 1 else 0, 0.2)
    model.bfloat16().save_pretrained("hf", max_shard_size="30KB")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(text)], 300, show_progress=False, special_tokens=["<|endoftext|>", "<|im_end|>"])
    tokenizer.save("hf/tokenizer.json")
    return transformers.AutoModelForCausalLM.from_pretrained("hf", dtype=torch.float32), tokenizer


def score_of(model, ids, last=None):
    ids = torch.tensor(ids)
    scores = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
    return scores[-(last or len(scores)) :].sum().item()
