"""Turns a model's dropout off."""

from torch import nn
from transformers import PreTrainedModel


def without_dropout(model: PreTrainedModel, adapters_too: bool = False) -> None:
    """Unlike evaluation mode, this by default leaves an adapter's dropout, which the user asked for."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and (adapters_too or ".lora_dropout" not in name):
            module.p = 0.0
        for key, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in key or "jitter" in key):
                setattr(module, key, 0.0)
