"""Changes to a loaded model that leave its weights as they are."""

import torch
from torch import nn
from transformers import PreTrainedModel

from app.model.matmul import OneDnnLinear, prefers_onednn


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def speed_up(model: PreTrainedModel, device: torch.device, bf16: bool, compiled: bool) -> None:
    if device.type == "cpu" and not bf16 and prefers_onednn():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear
    if compiled:
        for layer in decoder_layers(model):
            layer.compile(dynamic=True)


def without_dropout(model: PreTrainedModel) -> None:
    """Evaluation mode would turn off activation checkpointing too. An adapter's dropout is the user's, and stays."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and ".lora_dropout" not in name:
            module.p = 0.0
        for key, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in key or "jitter" in key):
                setattr(module, key, 0.0)
