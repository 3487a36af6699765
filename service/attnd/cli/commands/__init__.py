"""`attnd explain`, `attnd run` and `attnd check`: each is the `main` of the module with its name."""
