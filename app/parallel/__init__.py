"""This package spreads a model over the ranks, and runs their collectives."""
