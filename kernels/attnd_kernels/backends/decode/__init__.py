"""Attention of a few rows over a paged KV cache, or over listed keys, in plain Triton."""
