"""Using a trained model: scores, perplexity, rescoring and decoding."""

PRECISIONS = ("fp32", "tf32", "bf16")
#: A number of sentences that means as many as the model can read.
ALL_CONTEXT = 1 << 30
