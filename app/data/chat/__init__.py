"""Loss masks for conversations, derived from the model's own chat template."""
