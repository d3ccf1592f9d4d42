"""This package runs the layers that mix tokens, which must know where each document begins and ends."""
