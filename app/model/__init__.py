"""This package builds a model, and runs it from a micro-batch to its loss."""
