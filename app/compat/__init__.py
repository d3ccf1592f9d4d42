"""Names that are private to torch, or that only some of its supported versions have."""
