"""How the decoder layers run in a training pass: compiled or not, and kept or recomputed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from app.messages import UserError


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def can_recompute(model: PreTrainedModel) -> bool:
    return bool(model.supports_gradient_checkpointing and _outermost_layers(model))


class LayerRunner:
    """Wraps each layer's `forward`. Its two settings may change between steps.

    The checkpoint lies outside the compiled code. transformers' own lies inside, where it keeps torch from compiling
    anything. FSDP's hooks stay outside both.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.recompute = self.compile = False
        self._name, self._can_recompute = type(model).__name__, can_recompute(model)
        for layer in _outermost_layers(model):
            layer.forward = self._wrapped(layer.forward)

    def configure(self, recompute: bool, compile: bool) -> None:
        if recompute and not self._can_recompute:
            raise UserError(f"{self._name} cannot recompute its layers. Add train.activation_checkpointing=false.")
        self.recompute, self.compile = recompute, compile

    def _wrapped(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        compiled = functools.cache(lambda: torch.compile(forward, dynamic=True))

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():  # compiling again for evaluation would cost more than it saves
                return forward(*args, **kwargs)
            layer = functools.partial(compiled() if self.compile else forward, **kwargs)
            return checkpoint(layer, *args, use_reentrant=False) if self.recompute else layer(*args)

        return run


def _outermost_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Those that transformers marks for checkpointing or, in a model that marks none, the decoder layers."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    layers = layers or decoder_layers(model)
    inner = {module for layer in layers for module in layer.modules() if module is not layer}
    return [layer for layer in layers if layer not in inner]
