"""Using a trained model: scores, perplexity, decoding, export."""
