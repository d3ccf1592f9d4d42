"""The start-up proofs check each fast route against plain fp32 code, forward and backward, with no collective."""
