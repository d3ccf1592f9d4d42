"""Checks of a config, which import nothing slow. Each refusal names the override that mends it."""
