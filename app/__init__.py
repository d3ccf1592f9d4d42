"""Spanloom: fine-tune Hugging Face causal language models."""

from app.extras import quiet_optional_imports

quiet_optional_imports()
