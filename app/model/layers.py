"""How the decoder layers run in a training pass: compiled or not, and kept or recomputed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from app.messages import UserError
from app.model.mixers.context import current, following
from app.model.traits import ModelTraits


class LayerRunner:
    """Wraps each layer's `forward`. Its two settings may change between steps.

    The checkpoint lies outside the compiled code. transformers' own lies inside, where it keeps torch from compiling
    anything. FSDP's hooks stay outside both.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.recompute = self.compile = False
        traits = ModelTraits(model)
        self._name, self._can_recompute = type(model).__name__, traits.can_recompute
        for layer in traits.outermost_layers:
            layer.forward = self._wrapped(layer.forward)

    def configure(self, recompute: bool, compile: bool) -> None:
        if recompute and not self._can_recompute:
            raise UserError(
                f"{self._name} does not support activation checkpointing. Add train.activation_checkpointing=false."
            )
        self.recompute, self.compile = recompute, compile

    def _wrapped(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        compiled = functools.cache(lambda: torch.compile(forward, dynamic=True))

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():  # compiling again for evaluation would cost more than it saves
                return forward(*args, **kwargs)
            context = current()

            def layer(*inputs: Any) -> Any:
                with following(context):  # again, when the backward pass recomputes the layer
                    return (compiled() if self.compile else forward)(*inputs, **kwargs)

            return checkpoint(layer, *args, use_reentrant=False) if self.recompute else layer(*args)

        return run
