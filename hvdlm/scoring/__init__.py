"""Using a trained model: scores, perplexity, rescoring and decoding."""

PRECISIONS = ("fp32", "tf32", "bf16")
