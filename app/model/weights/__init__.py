"""This package reads a base model: its config, its tokenizer and its weights."""
