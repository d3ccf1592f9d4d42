"""Proofs run on a copy of the model without weights, and fill its modules with random values one at a time.

The copy is never sharded, so running one of its modules needs no other rank. Unlike a new run's, its adapters are not
zero, and its rounding errors do not depend on the outliers of a trained model.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from app.config.execution import Routes
from app.model.kernels.switch import using
from app.model.precision import WorkingWeights, autocast
from app.model.proofs.comparison import Results, backward_pass, gradients_of, random_values

Forward = Callable[[Tensor], Any]

_NF4_SCALE = 2**-4


def without_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy whose parameters and buffers are on the meta device."""
    memo: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    memo |= {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, memo)


def kind_of(module: nn.Module) -> tuple[object, ...]:
    """Return a key that is equal for modules which differ only in their values and their place in the model."""
    settings = [
        (type(own), key, value)
        for own in module.modules()
        for key, value in vars(own).items()
        if isinstance(value, bool | int | float | str | None) and not key.endswith(("idx", "index", "id", "number"))
    ]
    return tuple(settings), tuple((name, p.shape, p.requires_grad) for name, p in module.named_parameters())


@dataclass(frozen=True)
class ModuleCopy:
    """This class runs one module of the weightless copy, with the same random parameters every time."""

    module: nn.Module
    buffers: dict[str, Tensor]
    """The buffers come from the real module."""
    device: torch.device
    most_experts: int | None = None

    def differentiate(
        self, forward: Forward, inputs: Tensor, routes: Routes, dtype: torch.dtype, counted: Tensor | None = None
    ) -> Results:
        """Return the output and the gradients of `forward`, which calls the module."""
        inputs = inputs.detach().requires_grad_()
        # The fused linear route has one code path for the first gradient, and another to accumulate onto it.
        passes = 2 if routes.linear == "fused" and any(type(own) is nn.Linear for own in self.module.modules()) else 1
        with self.filled(dtype) as masters, using(routes):
            for _ in range(passes):
                with autocast(self.device, dtype is torch.bfloat16):
                    output = forward(inputs)
                results = backward_pass(output, counted)
            gradients = gradients_of({"the input": inputs} | masters)
        return results | {name: gradient.div_(passes) for name, gradient in gradients.items()}

    @contextmanager
    def filled(self, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
        """Give the module working weights of this dtype, as a run does, and yield its parameters' fp32 masters."""
        empty = dict(self.module.named_parameters(remove_duplicate=False)) | dict(self.module.named_buffers())
        try:
            for seed, (name, tensor) in enumerate(empty.items(), start=1):
                values = self.buffers[name] if name in self.buffers else self._parameter(name, tensor, dtype, seed)
                self._set(name, values)
            masters: dict[str, Tensor] = dict(self.module.named_parameters())
            with WorkingWeights(self.module, dtype, lambda _: None).in_place():
                yield masters
        finally:
            for name, tensor in empty.items():
                self._set(name, tensor)

    def _set(self, name: str, tensor: Tensor) -> None:
        path, _, own_name = name.rpartition(".")
        setattr(self.module.get_submodule(path), own_name, tensor)

    def _parameter(self, name: str, empty: Tensor, dtype: torch.dtype, seed: int) -> nn.Parameter:
        shape = list(empty.shape)
        owner = self.module.get_submodule(name.rpartition(".")[0])
        if self.most_experts is not None and "is_transposed" in vars(owner):  # only fused experts have this attribute
            shape[0] = min(shape[0], self.most_experts)
        if not empty.is_floating_point():  # NF4's codes
            generator = torch.Generator(self.device).manual_seed(seed)
            codes = torch.randint(256, shape, generator=generator, dtype=empty.dtype, device=self.device)
            return nn.Parameter(codes, requires_grad=False)
        values = random_values(*shape, device=self.device, seed=seed)
        if name.endswith("_scales"):
            values.fill_(_NF4_SCALE)
        elif name.endswith("bias"):
            values /= 8
        elif len(shape) < 2:
            values = (1 + values / 8).bfloat16().float()
        else:  # a power of two near 1 / sqrt(inputs), which keeps the values exact in bf16
            values /= 2 ** (shape[-1].bit_length() // 2)
        return nn.Parameter(values if empty.requires_grad else values.to(dtype), empty.requires_grad)
