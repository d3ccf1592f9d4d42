"""This package holds the fast routes that replace a model's own modules, and the stage that swaps them in."""
