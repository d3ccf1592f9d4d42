"""The command line. Nothing here imports torch, so help and mistakes come back at once."""
