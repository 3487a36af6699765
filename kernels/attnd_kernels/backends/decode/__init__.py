"""A few rows on long, paged keys: the kernel for decoding, and the one that appends. Plain Triton."""
