"""This module applies compilation, activation checkpointing and tiling to the decoder layers."""

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from app.arithmetic import ceil_div
from app.compat.operators import configure_compiler
from app.config.execution import MemorySettings
from app.messages import UserError
from app.model.mixers.context import current, following
from app.model.traits import Architecture, ModelTraits

TILE_TOKENS = 2048


class LayerRunner:
    """The runner wraps each layer's `forward`. Its settings may change between steps.

    The checkpoint lies outside the compiled code. transformers' own lies inside, where it keeps torch from compiling
    anything. FSDP's hooks stay outside both.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.memory = MemorySettings(max_tokens=0, activation_checkpointing=False)
        self.compile = False
        self._traits = ModelTraits(model)
        self._hidden = 0  # known once tiling is set up
        for number, layer in enumerate(self._traits.outermost_layers):
            layer.forward = self._wrapped(number, layer)

    def configure(self, memory: MemorySettings, compile: bool) -> None:
        traits = self._traits
        if memory.activation_checkpointing and not traits.can_recompute:
            raise UserError(
                f"{type(traits.model).__name__} does not support activation checkpointing. "
                "Add train.activation_checkpointing=false."
            )
        if memory.tiled and not self._hidden:
            self._hidden = Architecture(traits.model.config).sizes.hidden
            for module in traits.tokenwise_modules:
                module.forward = functools.partial(self._in_tiles, module, module.forward)
        if compile:
            configure_compiler()
        self.memory, self.compile = memory, compile

    def _in_tiles(
        self, module: torch.nn.Module, forward: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor
    ) -> Tensor:
        """Each input is [..., tokens or heads, features]. A tile keeps only its input, and is recomputed by itself."""
        inputs = [*args, *kwargs.values()]
        tiles = ceil_div(inputs[0].numel(), TILE_TOKENS * max(inputs[0].shape[-1], self._hidden))
        # Under EP every rank must call the experts equally often.
        if not self.memory.tiled or tiles < 2 or getattr(module, "dispatch_rows", None):
            return forward(*args, **kwargs)

        positional, names = len(args), list(kwargs)  # a closure over the inputs would keep them alive

        def one_tile(*own: Tensor) -> Tensor:
            return forward(*own[:positional], **dict(zip(names, own[positional:], strict=True)))

        return _tile_by_tile(one_tile, inputs, tiles)

    def _wrapped(self, number: int, layer: torch.nn.Module) -> Callable[..., Any]:
        forward = layer.forward
        compiled = functools.cache(lambda: torch.compile(forward, dynamic=True))

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():  # compiling again for evaluation would cost more than it saves
                return forward(*args, **kwargs)
            function = compiled() if self.compile else forward
            if self.compile and args and not args[0].requires_grad and _trains(layer):
                args = args[0].detach().requires_grad_(), *args[1:]  # so that it shares the later layers' graph
            if not self.memory.recomputes(number):
                return function(*args, **kwargs)
            return self._checkpointed(functools.partial(function, **kwargs), args)

        return run

    def _checkpointed(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        first = again = current()
        if first is not None and self.memory.keeps_attention:
            first = replace(first, kept_attention=[])
            again = replace(first, recomputing=True)
        contexts = itertools.chain([first], itertools.repeat(again))

        def in_context(*inputs: Any) -> Any:
            with following(next(contexts)):
                return function(*inputs)

        with save_on_cpu(pin_memory=torch.cuda.is_available()) if self.memory.offload else nullcontext():
            return checkpoint(in_context, *args, use_reentrant=False)


def _trains(layer: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())


@torch.compiler.disable
def _tile_by_tile(function: Callable[..., Tensor], inputs: list[Tensor], tiles: int) -> Tensor:
    if torch.is_grad_enabled():
        function = functools.partial(checkpoint, function, use_reentrant=False)
    parts = zip(*(tensor.chunk(tiles, dim=-2) for tensor in inputs), strict=True)
    return torch.cat([function(*own) for own in parts], dim=-2)
