"""This package groups samples into steps and micro-batches, by pure functions from lengths and ids to indices."""
