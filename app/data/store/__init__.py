"""This package builds a token store, by tokenizing rows or by mapping files of tokens, and reads it."""
