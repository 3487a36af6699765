"""The released names of this package that have since moved or changed. No process needs them to run."""
