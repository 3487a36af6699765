"""The engine process: it owns the device and the caches. Start at `loop`."""
