"""`model.quantize=nf4` holds frozen weights in QLoRA's 4-bit NormalFloat (Dettmers and others, 2023).

A quantized weight NAME becomes two plain parameters, NAME_codes and NAME_scales, which FSDP and EP shard like any
other. NAME itself becomes a property that dequantizes, so a model that reads its weights directly stays correct.
bitsandbytes does the arithmetic.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from app.arithmetic import ceil_div
from app.model.kernels.matmul import product
from app.model.traits import ModelTraits
from app.model.weights.reading import Weights, local_part

BLOCK = 64
"""This many values share a scale. It is their largest magnitude, so the weights' dtype holds it exactly."""
_BLOCKS_AT_ONCE = 2**14  # quantizing takes many times a block's memory


class Nf4Weight(NamedTuple):
    """An NF4 weight is one matrix or, along a first axis, one matrix for each expert."""

    codes: Tensor  # [..., blocks, BLOCK / 2] bytes
    scales: Tensor  # [..., blocks]
    shape: Sequence[int]  # of one matrix

    def dequantized(self) -> Tensor:
        """Return the weight in the dtype of the scales."""
        scales = self.scales
        if scales.is_meta:  # a dry run needs no bitsandbytes
            values = scales.new_empty(*scales.shape, BLOCK)
        else:
            from bitsandbytes.functional import QuantState, dequantize_4bit

            shape = torch.Size([*scales.shape, BLOCK])
            state = QuantState(scales.flatten().float(), shape, blocksize=BLOCK, quant_type="nf4", dtype=scales.dtype)
            values = dequantize_4bit(self.codes.view(-1, 1), state)
        return values.flatten(-2)[..., : math.prod(self.shape)].reshape(*scales.shape[:-1], *self.shape)


def nf4_weight(module: nn.Module, name: str) -> Nf4Weight | None:
    """Return this rank's part of the weight, or None if it is not quantized."""
    if (shape := getattr(module, "nf4_shapes", {}).get(name)) is None:
        return None
    return Nf4Weight(local_part(getattr(module, f"{name}_codes")), local_part(getattr(module, f"{name}_scales")), shape)


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Return the numbers of trained and frozen parameters. A quantized weight counts at its unquantized size."""
    parameters = dict(model.named_parameters())
    trained = sum(parameter.numel() for parameter in parameters.values() if parameter.requires_grad)
    total = sum(parameter.numel() for parameter in parameters.values())
    for path, module in model.named_modules():
        for name, shape in getattr(module, "nf4_shapes", {}).items():
            codes, scales = (parameters[f"{path}.{name}_{part}"] for part in ("codes", "scales"))
            total += math.prod([*scales.shape[:-1], *shape]) - codes.numel() - scales.numel()
    return trained, total - trained


def convert_to_nf4(model: PreTrainedModel) -> None:
    """Give the frozen linear layers and experts their quantized shape, on the meta device."""
    for module, names in ModelTraits(model).quantizable_weights.items():
        shapes = {}
        for name in names:
            weight = module.get_parameter(name)
            shapes[name] = tuple(weight.shape[-2:])
            blocks = *weight.shape[:-2], ceil_div(math.prod(shapes[name]), BLOCK)
            parts = {"codes": ((*blocks, BLOCK // 2), torch.uint8), "scales": (blocks, weight.dtype)}
            delattr(module, name)
            for part, (shape, dtype) in parts.items():
                empty = torch.empty(shape, dtype=dtype, device="meta")
                module.register_parameter(f"{name}_{part}", nn.Parameter(empty, requires_grad=False))
        vars(module)["nf4_shapes"] = shapes
        module.__class__ = _quantized_class(cast(Any, type(module)), tuple(names))


def as_nf4(model: PreTrainedModel, weights: Weights, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights for a model that `convert_to_nf4` has changed, quantizing each on the `device`."""
    for name, tensor in weights:
        path, _, own_name = name.rpartition(".")
        module = model.get_submodule(path)
        target = nf4_weight(getattr(module, "base_layer", module), own_name)
        if target is None:
            yield name, tensor
        else:
            codes, scales = _quantized(tensor, target.scales.dtype, device)
            yield f"{name}_codes", codes
            yield f"{name}_scales", scales


def _quantized(weight: Tensor, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    from bitsandbytes.functional import quantize_4bit

    values = weight.flatten(-2)
    if short := -values.shape[-1] % BLOCK:
        values = F.pad(values, (0, short))
    codes, scales = [], []
    for blocks in values.reshape(-1, BLOCK).split(_BLOCKS_AT_ONCE):
        packed, state = quantize_4bit(blocks.to(device, dtype), blocksize=BLOCK, quant_type="nf4")
        codes.append(packed)
        scales.append(state.absmax)
    return torch.cat(codes).view(*weight.shape[:-2], -1, BLOCK // 2), torch.cat(scales).view(*weight.shape[:-2], -1)


@functools.cache
def _quantized_class(stock: Any, names: tuple[str, ...]) -> type[nn.Module]:
    members: dict[str, Any] = {name: property(functools.partial(_dequantized, name=name)) for name in names}
    if stock.forward is nn.Linear.forward:
        members["forward"] = _linear_forward
    return type(stock.__name__, (stock,), members | {"__module__": stock.__module__})


def _dequantized(module: nn.Module, name: str) -> Tensor:
    weight = nf4_weight(module, name)
    assert weight is not None
    return weight.dequantized()


def _linear_forward(layer: Any, inputs: Tensor) -> Tensor:
    scales = layer.weight_scales
    output = _Nf4Linear.apply(inputs.to(scales.dtype), layer.weight_codes, scales, layer.nf4_shapes["weight"])
    return output if layer.bias is None else output + layer.bias


class _Nf4Linear(torch.autograd.Function):
    """The backward pass dequantizes again, where autograd would keep the whole weight."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, codes: Tensor, scales: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.shape = shape
        return (_operator if torch.compiler.is_compiling() else _product)(inputs, codes, scales, shape, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        multiply = _operator if torch.compiler.is_compiling() else _product
        return multiply(grad, codes, scales, ctx.shape, True), None, None, None


def _product(rows: Tensor, codes: Tensor, scales: Tensor, shape: Sequence[int], backward: bool) -> Tensor:
    weight = Nf4Weight(codes, scales, shape).dequantized()
    return product(rows, weight.T if backward else weight)


def _product_shape(rows: Tensor, codes: Tensor, scales: Tensor, shape: Sequence[int], backward: bool) -> Tensor:
    return rows.new_empty(*rows.shape[:-1], shape[1 if backward else 0])


# Opaque to torch.compile, which would otherwise dequantize once and keep the result.
_operator = torch.library.custom_op("spanloom::nf4_product", _product, mutates_args=())
_operator.register_fake(_product_shape)
