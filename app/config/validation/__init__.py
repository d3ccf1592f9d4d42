"""This package checks a config, and imports nothing slow. Each refusal names an override that fixes it."""
