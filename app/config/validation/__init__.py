"""Checks of a config, which import nothing slow. Each refusal names an override that fixes it."""
