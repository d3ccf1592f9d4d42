"""This package measures the model on held-out data. base.py defines the evaluator interface."""
