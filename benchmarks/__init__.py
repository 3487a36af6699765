"""Speed, measured beside the peers. Run a module with `python -m`."""
