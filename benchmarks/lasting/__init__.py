"""Caches that last: under a window, past the device's memory, and through restarts."""
