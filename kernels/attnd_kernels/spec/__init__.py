"""What a request means: masks, biases, layouts and their checks. Imports no torch."""
