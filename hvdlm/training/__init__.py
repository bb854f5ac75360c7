"""Training: `start.train` starts a run, and `trainer.Trainer` takes its steps."""
