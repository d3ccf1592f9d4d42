"""`spanloom convert` turns a TRL, Axolotl or LLaMA-Factory config into a recipe."""
