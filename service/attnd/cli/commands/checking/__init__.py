"""The parts of `attnd check`."""
