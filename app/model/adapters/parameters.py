"""This module adds a low-rank pair to a bare parameter, such as each expert's projection or a router's weight.

peft's own `target_parameters` forms W + BA for all experts in each pass, and can be neither split over ranks nor
compiled. Here a parameter NAME gets NAME_lora_A [experts, rank, in], NAME_lora_B [experts, out, rank] and
NAME_lora_scaling, on the stock module. A matrix's factors have no axis of experts.

The registered experts function multiplies by the factors itself. In any other module the frozen value moves to
NAME_lora_base, and NAME becomes a property that adds the adapter's change to it.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

FROZEN_SUFFIX = "_lora_base"


def factor_shapes(module: nn.Module, name: str, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    weight = module.get_parameter(name)
    *experts, outputs, inputs = (weight.mT if _is_transposed(module) else weight).shape
    return (*experts, rank, inputs), (*experts, outputs, rank)


def add_factors(module: nn.Module, name: str, rank: int, scaling: float, is_registered: bool) -> None:
    """`is_registered` tells that the module is fused experts which take the registered experts function."""
    for factor, shape in zip("AB", factor_shapes(module, name, rank), strict=True):
        module.register_parameter(f"{name}_lora_{factor}", nn.Parameter(torch.empty(shape, device="meta")))
    vars(module)[f"{name}_lora_scaling"] = scaling
    if not is_registered:
        module.register_parameter(name + FROZEN_SUFFIX, module.get_parameter(name))
        delattr(module, name)
        module.__class__ = _adapted_class(type(module), name)  # type: ignore[arg-type]


@functools.cache
def _adapted_class(stock: Any, name: str) -> type[nn.Module]:
    members = {name: property(functools.partial(_adapted, name=name)), "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)


def _adapted(module: nn.Module, name: str) -> Tensor:
    frozen = getattr(module, name + FROZEN_SUFFIX)
    a = getattr(module, f"{name}_lora_A")
    b = getattr(module, f"{name}_lora_B")
    return frozen + change(module, a, b, getattr(module, f"{name}_lora_scaling")).to(frozen.dtype)


def change(module: nn.Module, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    """Return what the factors add to one of the module's parameters."""
    product = (b * scaling) @ a
    return product.mT if _is_transposed(module) else product


def _is_transposed(module: nn.Module) -> bool:
    return getattr(module, "is_transposed", False)


def to_peft(name: str, factor: Tensor) -> Tensor:
    """peft stores the experts' A as [experts * rank, in], and their B as [out, rank * experts]."""
    if factor.ndim == 2:
        return factor
    return factor.flatten(0, 1) if name.endswith("A") else factor.permute(1, 2, 0).flatten(1)


def from_peft(module: nn.Module, name: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return peft's stored factors in our shapes, or None if they do not fit the parameter."""
    weight = module.get_parameter(name)
    if weight.ndim == 3 and len(a) % len(weight) == 0 and b.shape[1] == len(a):
        a = a.unflatten(0, (len(weight), -1))
        b = b.unflatten(1, (-1, len(weight))).permute(2, 0, 1)
    return (a, b) if (a.shape, b.shape) == factor_shapes(module, name, a.shape[-2]) else None
