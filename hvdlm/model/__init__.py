"""The transformer. It knows nothing of ranks or files."""
