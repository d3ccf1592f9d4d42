"""This package finds, checks and decodes the images of records, and runs the processor of a model on them."""
