"""This package derives the loss masks of conversations from the model's own chat template."""
