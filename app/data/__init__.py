"""This package turns a data source into tokenized samples, and knows nothing of models or ranks."""
