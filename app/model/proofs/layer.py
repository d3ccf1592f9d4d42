"""The proof of a whole decoder layer, with all of its routes, compiled and checkpointed as in a step."""

from typing import Any

import torch
from torch import Tensor

from app.config.routes import PLAIN, Routes
from app.model.experts.load import collecting_choices
from app.model.kernels.switch import Example, using
from app.model.mixers.context import MixerContext, following
from app.model.precision import autocast
from app.model.proofs.comparison import (
    Disagreement,
    Results,
    from_reference,
    map_tensors,
    random_values,
    require_agreement,
    widened,
)
from app.model.proofs.specimens import Specimen

_LEAST_ROUTED_ALIKE = 0.1


def prove_layer(
    specimen: Specimen, example: Example, context: MixerContext | None, routes: Routes, dtype: torch.dtype
) -> None:
    """The specimen's `forward` is that of a step. The reference is its class's own, on the plain routes."""
    layer, (hidden, *others) = specimen.module, example.args
    inputs = random_values(*hidden.shape, device=hidden.device)

    def forward(inputs: Tensor, is_plain: bool, in_fp32: bool) -> Tensor:
        arguments = others, example.kwargs
        args, kwargs = widened(arguments) if in_fp32 else map_tensors(Tensor.detach, arguments)
        with following(context):
            output = type(layer).forward(layer, inputs, *args, **kwargs) if is_plain else layer(inputs, *args, **kwargs)
        return output[0] if isinstance(output, tuple | list) else output

    def choices(is_plain: bool, in_fp32: bool) -> list[Tensor]:
        own_type = torch.float32 if in_fp32 else dtype
        precision = autocast(hidden.device, own_type is torch.bfloat16)
        with specimen.filled(own_type), using(PLAIN if is_plain else routes), collecting_choices() as found, precision:
            forward(inputs.to(torch.float32 if in_fp32 else hidden.dtype).requires_grad_(), is_plain, in_fp32)
        return [torch.cat(found).sort().values]

    def run(is_plain: bool, in_fp32: bool) -> Results:
        return specimen.differentiate(
            lambda inputs: forward(inputs, is_plain, in_fp32),
            inputs if in_fp32 else inputs.to(hidden.dtype),
            PLAIN if is_plain else routes,
            torch.float32 if in_fp32 else dtype,
            counted,
        )

    counted = None
    if any(hasattr(module, "dispatch_rows") for module in layer.modules()):
        plain = from_reference(lambda: choices(True, True) + choices(True, False))
        counted = _routed_alike([*plain, *choices(False, False)], hidden)
    require_agreement(lambda: run(False, False), lambda: run(True, True), dtype, lambda: run(True, False))


def _routed_alike(choices: list[Any], hidden: Tensor) -> Tensor:
    """Mark the tokens that go to the same experts in every run. Rounding sends a few elsewhere, which is no fault."""
    alike = torch.stack([(own == choices[0]).all(dim=-1) for own in choices[1:]]).all(dim=0)
    alike = alike.view(-1, hidden.shape[0] * hidden.shape[1]).all(dim=0)
    if alike.float().mean() < _LEAST_ROUTED_ALIKE:
        raise Disagreement("it sends nearly every token to other experts")
    return alike.view(*hidden.shape[:2], *[1] * (hidden.ndim - 2))
