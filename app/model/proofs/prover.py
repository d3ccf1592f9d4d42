"""The prover finds every kind of call that a model makes to each part of a step, and proves a route on each kind."""

import functools
from collections.abc import Collection, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from app.batching.microbatch import MicroBatch
from app.compat.models import attention_implementation
from app.config.execution import MemorySettings, Routes
from app.model.experts.function import Compute, use_own_function
from app.model.forward import ModelWithLoss, set_attention
from app.model.freezing import without_dropout
from app.model.kernels.stage import swap_in_kernels, swapped_part
from app.model.kernels.switch import Example, Examples, recording
from app.model.layers import LayerRunner
from app.model.mixers.context import MixerContext
from app.model.proofs.attention import prove_attention
from app.model.proofs.comparison import map_tensors
from app.model.proofs.copies import ModuleCopy, kind_of, without_weights
from app.model.proofs.layer import prove_layer
from app.model.proofs.parts import PROVED_EXPERTS, prove_call, prove_experts, prove_head, prove_module
from app.model.traits import Architecture, ModelTraits, expert_count


class Prover:
    """Create the prover before any kernel is swapped in. Call `observe` once, when the model has its weights."""

    def __init__(self, model: PreTrainedModel, parts: Collection[str], ep: int) -> None:
        self._copy, self._ep = without_weights(model).train(), ep
        without_dropout(self._copy, adapters_too=True)
        swap_in_kernels(self._copy, parts)
        self._paths = {module: path for path, module in self._copy.named_modules()}
        traits = ModelTraits(self._copy)
        self._swapped = [(module, part) for module in self._paths if (part := swapped_part(module))]
        self._layers = LayerRunner(self._copy)
        self._layer_paths = [self._paths[layer] for layer in _one_of_each_kind(traits.outermost_layers)]
        self._examples: Examples = {}
        self._layer_examples: dict[str, Example] = {}
        self._context: MixerContext | None = None

    def observe(self, loss_model: ModelWithLoss, batch: MicroBatch) -> None:
        """Run the real model once, and keep an example of each kind of call. Every rank calls this."""
        self.forget_examples()
        self._model, self._device = loss_model, batch.input_ids.device
        self._dtype = torch.bfloat16 if loss_model.bf16 else torch.float32
        with ExitStack() as hooks, recording() as self._examples:
            for path in self._layer_paths:
                keep = functools.partial(self._keep_layer_example, path)
                layer = loss_model.model.get_submodule(path)
                hooks.enter_context(layer.register_forward_pre_hook(keep, with_kwargs=True))
            loss_model(batch)
        self._context = MixerContext(batch) if loss_model.options.planned_attention else None
        set_attention(self._copy, attention_implementation(ModelTraits(loss_model.model).backbone))

    def forget_examples(self) -> None:
        self._examples, self._layer_examples, self._context = {}, {}, None

    def prove(self, part: str, routes: Routes, longest: int, spans: bool) -> None:
        """Prove one part's route. Samples have at most `longest` tokens, and may have bidirectional `spans`."""
        examples = self._examples.get(part, {}).values()
        if part == "attention":
            for example in examples:
                prove_attention(example, routes, longest, spans)
        elif part in ("rope", "scan"):
            for example in examples:
                prove_call(example, self._context, routes, self._dtype)
        elif part == "experts":
            for experts in _one_of_each_kind(list(ModelTraits(self._copy).experts.values())):
                use_own_function(experts, functools.partial(_fold, PROVED_EXPERTS) if self._ep > 1 else None)
                prove_experts(self._copy_of(experts, PROVED_EXPERTS), routes, self._dtype)
        elif part == "head":
            traits = ModelTraits(self._copy)
            vocabulary, has_bias = Architecture(self._copy.config).vocabulary, traits.head_bias is not None
            prove_head(vocabulary, has_bias, self._model.transform, self._device, routes, self._dtype)
        else:
            modules = [module for module, own in self._swapped if own == part]
            if part == "linear" and routes.linear == "fused":
                modules = [module for module in modules if any(p.requires_grad for p in module.parameters())]
            for module in _one_of_each_kind(modules):
                prove_module(part, self._copy_of(module), routes, self._dtype)

    def prove_layers(self, routes: Routes, memory: MemorySettings, compile: bool) -> None:
        """Prove one layer of each kind. The compiled code is kept, and the run's own layers then use it."""
        self._layers.configure(replace(memory, recomputed_layers=None), compile)
        # Under EP a rank holds only its share of a layer's experts, so the router's choices are folded onto that share.
        own_experts = None
        for experts in ModelTraits(self._copy).experts.values() if self._ep > 1 else ():
            own_experts = expert_count(experts) // self._ep
            use_own_function(experts, functools.partial(_fold, own_experts))
        for path, example in self._layer_examples.items():
            module_copy = self._copy_of(self._copy.get_submodule(path), own_experts)
            prove_layer(module_copy, example, self._context, routes, self._dtype)

    def _copy_of(self, module: nn.Module, most_experts: int | None = None) -> ModuleCopy:
        buffers = dict(self._model.model.get_submodule(self._paths[module]).named_buffers())
        return ModuleCopy(module, buffers, self._device, most_experts)

    def _keep_layer_example(self, path: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Record a layer's first call. The arguments are copied first, as some layers add to a mapping they get."""
        kwargs = dict(kwargs)
        args = args or (kwargs.pop("hidden_states", None),)
        if isinstance(args[0], Tensor):
            self._layer_examples.setdefault(path, Example(layer, *map_tensors(Tensor.detach, (args, kwargs))))


def _one_of_each_kind(modules: list[nn.Module]) -> Iterator[nn.Module]:
    kinds: dict[Hashable, nn.Module] = {}
    for module in modules:
        kinds.setdefault(kind_of(module), module)
    return iter(kinds.values())


@torch.compiler.disable
def _fold(experts: int, rows: Tensor, counts: Tensor, compute: Compute) -> Tensor:
    """Replace expert parallelism's all-to-all. Each local expert takes the rows of several consecutive experts."""
    return compute(rows, counts.view(min(experts, len(counts)), -1).sum(dim=1))
