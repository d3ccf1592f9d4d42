"""Changes to a loaded model that leave its weights as they are."""

import torch
from torch import nn
from transformers import PreTrainedModel

from app.model.matmul import OneDnnLinear, prefers_onednn


def speed_up(model: PreTrainedModel, device: torch.device, bf16: bool) -> None:
    # cuDNN's attention plans anew for each shape, which takes about a second, and every batch has its own.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if device.type == "cpu" and not bf16 and prefers_onednn():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear


def without_dropout(model: PreTrainedModel) -> None:
    """Unlike evaluation mode, this leaves an adapter's dropout, which the user asked for."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and ".lora_dropout" not in name:
            module.p = 0.0
        for key, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in key or "jitter" in key):
                setattr(module, key, 0.0)
