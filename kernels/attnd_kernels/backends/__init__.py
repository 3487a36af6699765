"""The ways to run a job: `cpu`, `portable` and `hopper`."""
