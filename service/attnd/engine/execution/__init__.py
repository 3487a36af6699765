"""Runs attention on the device: decode steps on the fast path, and all else through the executor."""
