"""This package reads the command line. Nothing here imports torch, so help and errors come back at once."""
