"""Using a trained model: scores, perplexity, decoding, export."""

PRECISIONS = ("fp32", "tf32", "bf16")
