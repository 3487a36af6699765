"""The load generator behind `attnd bench`. It imports no torch."""
