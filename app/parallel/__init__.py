"""The ranks, their collectives, and a model spread over them."""
