"""Ways of keeping ranks together. A new one implements `base.Sync`, and gets a branch in `choice.make_sync`."""
