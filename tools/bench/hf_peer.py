"""What a user of transformers would write in place of hvdlm's commands.

usage: hf_peer.py score FOLDER TEXT | sample FOLDER COUNT | copy FOLDER OUT
"""

import sys
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.inference_mode()
def padded_scores(model: Any, tokenizer: Any, texts: list[str]) -> list[float]:
    """In batches of similar lengths."""
    batch_tokens = 2048 if model.device.type == "cpu" else 16384
    ids = [torch.tensor([*row, model.config.eos_token_id]) for row in tokenizer(texts).input_ids]
    order, scores = sorted(range(len(ids)), key=lambda i: -len(ids[i])), np.empty(len(ids))
    while order:
        batch, order = order[: (count := max(1, batch_tokens // len(ids[order[0]])))], order[count:]
        padded = torch.nn.utils.rnn.pad_sequence([ids[i] for i in batch], True, -100).to(model.device)
        logits = model(padded[:, :-1].clamp(min=0), use_cache=False).logits  # padding on the right needs no mask
        losses = F.cross_entropy(logits.flatten(0, 1), padded[:, 1:].flatten(), reduction="none")
        scores[batch] = -losses.view(len(batch), -1).sum(1).cpu().numpy()
    return scores.tolist()


def load(folder: object) -> tuple[Any, Any]:
    """In float32, as hvdlm scores by default."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.to(device), AutoTokenizer.from_pretrained(folder)


def main() -> None:
    _, action, folder, argument = sys.argv
    if action == "copy":
        AutoModelForCausalLM.from_pretrained(folder).save_pretrained(argument)
        AutoTokenizer.from_pretrained(folder).save_pretrained(argument)
        return
    model, tokenizer = load(folder)
    if action == "score":
        with open(argument) as file:
            print(*padded_scores(model, tokenizer, file.read().splitlines()), sep="\n")
    else:
        torch.manual_seed(0)
        start = torch.full((int(argument), 1), model.config.bos_token_id, device=model.device)
        ids = model.generate(start, do_sample=True, top_k=0, max_new_tokens=200)
        print(*tokenizer.batch_decode(ids, skip_special_tokens=True), sep="\n")


if __name__ == "__main__":
    main()
