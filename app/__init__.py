"""Spanloom: fine-tune Hugging Face causal language models."""

from app.extras import quiet_torchao_import

quiet_torchao_import()
