"""The fast routes that stand in for a model's own modules, and the one stage that swaps them in."""
