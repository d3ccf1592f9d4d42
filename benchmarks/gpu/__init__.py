"""Checks and benchmarks of the CUDA path. They use models with random weights, and need no network."""
