"""The layers that mix tokens, and so must know where each document begins and ends."""
