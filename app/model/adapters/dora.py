"""This module adds DoRA (Liu and others, 2024), which trains the length of each of a weight's rows beside its factors.

A layer's weight is then `magnitude * V / |V|`, where V is `W + scaling * B A` and |V| holds the norms of its rows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from app.config.adapters import MERGE_FIRST
from app.messages import UserError
from app.model.adapters.layout import AdapterLayout
from app.model.kernels.linear import ADAPTER_NAME
from app.model.traits import ModelTraits
from app.model.weights.quantize_nf4 import Nf4Weight
from app.model.weights.reading import Weights

MAGNITUDE = "lora_magnitude_vector"


class Magnitude(nn.Module):
    """This module takes the place of peft's `DoraLinearLayer`, and gives the same result with less memory.

    peft's multiplies the factors by an identity matrix of the input's width, keeps two outputs for the backward pass,
    and under dropout also keeps the dequantized weight.
    """

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(
        self, x: Tensor, lora_A: Any, lora_B: Any, scaling: float, base_layer: Any, base_result: Tensor | None, **_: Any
    ) -> Tensor:
        """Return what DoRA adds to the base layer's output. Under dropout, peft gives no `base_result`."""
        with torch.no_grad():  # as in the paper's section 4.3, the norms count as constants
            frozen = _by_output(base_layer, base_layer.weight)
            norms = _row_norms(torch.addmm(frozen, lora_B.weight, lora_A.weight, alpha=scaling))
        # The norms are rounded as the magnitudes are, so that a new adapter changes nothing in bf16 either.
        growth = self.weight.float() / norms.to(self.weight.dtype).float() - 1
        base = base_layer(x) if base_result is None else base_result
        base = base if base_layer.bias is None else base - base_layer.bias
        change = lora_B(lora_A(x) * scaling)
        return change + growth.to(change.dtype) * (base + change)


def _by_output(layer: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if isinstance(layer, Conv1D) else weight


def _row_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)


def magnitude_parameter(layer: str) -> str:
    return f"{layer}.{MAGNITUDE}.{ADAPTER_NAME}.weight"


def rescaled(layer: nn.Module, weight: Tensor, magnitudes: Tensor) -> Tensor:
    """Give each output of the layer's `weight`, in which the factors are merged already, its magnitude."""
    rows = _by_output(layer, weight)
    return _by_output(layer, rows * (magnitudes / _row_norms(rows))[:, None])


def require_dora_targets(layout: AdapterLayout, model: PreTrainedModel) -> None:
    if name := next(iter(layout.parameters), None):
        fix = MERGE_FIRST if layout.folder else "Add lora.experts=false, or lora.use_dora=false."
        raise UserError(f"peft has no DoRA for fused experts and other bare parameters, such as {name}. {fix}")
    if name := next(filter(ModelTraits(model).is_table, layout.layers), None):
        fix = MERGE_FIRST if layout.folder else "Move it from lora.targets to lora.modules_to_save."
        raise UserError(f"DoRA cannot go on {name}, since it would rebuild that whole token table in each pass. {fix}")


def _dora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if ADAPTER_NAME in getattr(module, MAGNITUDE, ())}


def replace_pefts_magnitudes(model: nn.Module) -> None:
    for layer in _dora_layers(model).values():
        magnitudes = getattr(layer, MAGNITUDE)
        magnitudes[ADAPTER_NAME] = Magnitude(magnitudes[ADAPTER_NAME].weight)


def with_first_magnitudes(model: nn.Module, weights: Weights) -> Weights:
    """Follow each DoRA layer's weight with its norms, as the run holds it. Saved magnitudes come later, and win.

    The norms are taken here, before any weight is sharded. Those of weights that are loaded already come first.
    """
    layers = {name: layer.base_layer for name, layer in _dora_layers(model).items()}
    loaded = [
        (magnitude_parameter(path), _row_norms(_by_output(layer, layer.weight.detach())))
        for path, layer in layers.items()
        if not any(parameter.is_meta for parameter in layer.parameters())
    ]

    def stream() -> Iterator[tuple[str, Tensor]]:
        yield from loaded
        codes = {}
        for name, tensor in weights:
            yield name, tensor
            path, _, kind = name.rpartition(".")
            if (layer := layers.get(path)) is None:
                continue
            if kind == "weight_codes":
                codes[path] = tensor
            elif kind == "weight_scales":
                held = Nf4Weight(codes.pop(path), tensor.to(layer.weight_scales.dtype), layer.nf4_shapes["weight"])
                yield magnitude_parameter(path), _row_norms(_by_output(layer, held.dequantized()))
            elif kind == "weight":
                yield magnitude_parameter(path), _row_norms(_by_output(layer, tensor.to(layer.weight.dtype)))

    return stream() if layers else weights


class DoraSizes(NamedTuple):
    outputs: int
    """DoRA keeps this many more values of each token for the backward pass, over all layers."""
    largest_matrix: int
    """DoRA forms one layer's weight at a time, and the largest has this many values."""


def dora_sizes(model: PreTrainedModel) -> DoraSizes:
    layers = _dora_layers(ModelTraits(model).backbone).values()
    largest = max((layer.in_features * layer.out_features for layer in layers), default=0)
    return DoraSizes(sum(layer.out_features for layer in layers), largest)
