"""The run directory: its lock, saving into it, and resuming from it."""
