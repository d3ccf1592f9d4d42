"""This module compares a route's output and gradients with a reference's, tensor by tensor."""

import copy
import math
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

Results = dict[str, Tensor]
"""Results hold an output and its gradients, each under the name that an error message uses for it."""

# An error up to this share of a tensor's norm counts as rounding. Each rounding to bf16 adds up to 0.4%.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.02}
# A gradient that is zero but for rounding, such as the key bias's, is measured against this share of the largest.
_NEGLIGIBLE = 1e-2
_COTANGENT_SEED = 2**31  # no input uses this seed


class Disagreement(Exception):
    """A route is wrong. The message is a clause, such as "its output is off by 50%"."""


class NoReference(Exception):
    """The plain code itself could not run, so nothing is known of the route."""


def random_values(*shape: int, device: torch.device, seed: int = 0) -> Tensor:
    """Return normal values that bf16 holds exactly, so that a route and its reference get the same inputs."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).bfloat16().float()


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply the function to each tensor in a call's arguments. The containers are copied, and keep their types."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update({key: map_tensors(function, item) for key, item in value.items()})
        return changed
    return value


def widened(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, value)


def backward_pass(output: Tensor | tuple[Any, ...], counted: Tensor | None = None) -> Results:
    """Differentiate a fixed random sum over the `counted` tokens of the output, and return the output."""
    parts = [part for part in output if isinstance(part, Tensor)] if isinstance(output, tuple) else [output]
    values = torch.cat([(part if counted is None else part * counted).flatten() for part in parts])
    values.backward(random_values(len(values), device=values.device, seed=_COTANGENT_SEED).to(values.dtype))
    return {"output": values.detach()}


def gradients_of(tensors: dict[str, Tensor]) -> Results:
    """Return the gradient of each tensor that requires one, with zeros where the backward pass did not reach."""
    trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    return {f"gradient of {name}": torch.zeros_like(t) if t.grad is None else t.grad for name, t in trained.items()}


def require_agreement(
    route: Callable[[], Results],
    reference: Callable[[], Results],
    dtype: torch.dtype,
    rounded_reference: Callable[[], Results] | None = None,
) -> None:
    """Raise `Disagreement` unless each of the route's results matches the fp32 reference, up to rounding in `dtype`.

    Where rounding errors can grow, as through a whole layer, `rounded_reference` runs the plain code in `dtype`. The
    tolerance then grows by twice that run's error.
    """
    expected = from_reference(reference)
    errors = _errors(route(), expected)
    allowed = dict.fromkeys(errors, _TOLERANCES[dtype])
    if max(errors.values()) > _TOLERANCES[dtype] and rounded_reference is not None and dtype is not torch.float32:
        for name, error in _errors(from_reference(rounded_reference), expected).items():
            allowed[name] += 2 * error if math.isfinite(error) else 0
    if wrong := [name for name in errors if errors[name] > allowed[name]]:
        name = "output" if "output" in wrong else max(wrong, key=errors.__getitem__)
        problem = f"is off by {errors[name]:.1%}" if math.isfinite(errors[name]) else "is not finite"
        raise Disagreement(f"its {name} {problem}")


def from_reference(compute: Callable[[], Any]) -> Any:
    try:
        return compute()
    except Exception as error:  # a model's own code may raise anything when it is run apart from the model
        raise NoReference from error


def _errors(found: Results, expected: Results) -> dict[str, float]:
    sizes = {name: tensor.float().square().mean().sqrt().item() for name, tensor in expected.items()}
    floor = _NEGLIGIBLE * max((size for name, size in sizes.items() if name.startswith("gradient")), default=0)
    errors = {}
    for name, wanted in expected.items():
        size = max(sizes[name], floor if name.startswith("gradient") else 0, torch.finfo(torch.float32).tiny)
        error = (found[name].float() - wanted).square().mean().sqrt().item() / size
        errors[name] = error if math.isfinite(error) else math.inf
    return errors
