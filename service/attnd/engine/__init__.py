"""The engine process, and what the other processes share with it or use to reach it."""
