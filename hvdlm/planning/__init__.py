"""Timing a config before it is trained: `hvdlm-doctor`, and `hvdlm-info --plan`."""
