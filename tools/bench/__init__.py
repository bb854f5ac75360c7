"""Benchmarks. Each runs us and its baselines in turn, and prints JSON lines. Run nothing else beside them."""
