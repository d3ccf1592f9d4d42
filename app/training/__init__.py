"""This package holds what each rank runs: the start-up checks, the training loop, evaluation and the final export."""
