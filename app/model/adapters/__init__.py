"""This package adds LoRA adapters to a model, and reads and writes them in peft's format."""
