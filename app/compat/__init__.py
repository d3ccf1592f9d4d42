"""This package wraps names that are private to torch, torchao or transformers, or that only some versions have."""
