"""This package generates answers from a model, and scores them with task metrics."""
