"""Development tools: test clusters, the soak test and benchmarks. Run them from the checkout with `python -m`."""
