"""What one client can do to another: `python -m benchmarks.neighbours`."""
