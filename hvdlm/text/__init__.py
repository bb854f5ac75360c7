"""Reading text files, and tokenizers."""
