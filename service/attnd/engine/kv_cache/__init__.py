"""The paged KV caches and resident tensors, and the pool of device memory that they share."""
