"""Decoding over a paged KV cache, in plain Triton: a split-KV attention kernel, and a kernel that appends."""
