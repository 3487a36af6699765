"""`attnd explain`, `attnd run` and `attnd check`. Each module of that name has a `main`."""
