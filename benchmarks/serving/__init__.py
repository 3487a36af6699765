"""attnd over HTTP, beside two baselines and an echo: `python -m benchmarks.serving`."""
