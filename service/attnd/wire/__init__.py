"""Bodies to tensors and back, one module an encoding. Knows nothing of attention, and imports no torch."""
