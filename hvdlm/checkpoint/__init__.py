"""The stored form of a model and of a run."""
