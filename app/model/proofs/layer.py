"""This module proves a whole decoder layer, with all of its routes, compiled and checkpointed as in a step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from app.config.execution import PLAIN, Routes
from app.model.experts.balance import collecting_choices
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
from app.model.proofs.copies import ModuleCopy

_LEAST_ROUTED_ALIKE = 0.1


def prove_layer(
    module_copy: ModuleCopy, example: Example, context: MixerContext | None, routes: Routes, dtype: torch.dtype
) -> None:
    """Compare the layer, run as in a training step, with its class's own `forward` on the plain routes."""
    ours = _Pass(module_copy, example, context, dtype, routes)
    exact = _Pass(module_copy, example, context, torch.float32, routes=None)
    rounded = _Pass(module_copy, example, context, dtype, routes=None)

    before = _random_state(module_copy.device)
    exact_choices = from_reference(exact.choices)
    if not torch.equal(before, _random_state(module_copy.device)):  # the layer has dropout under an unknown name
        module_copy.module.eval()
        exact_choices = from_reference(exact.choices)

    counted = None
    if exact_choices is not None:
        counted = _routed_alike(exact_choices, [from_reference(rounded.choices), ours.choices()], example.args[0])
    require_agreement(
        lambda: ours.results(counted), lambda: exact.results(counted), dtype, lambda: rounded.results(counted)
    )


@dataclass(frozen=True)
class _Pass:
    """A pass runs the layer in one dtype, on random hidden states and the example's other arguments."""

    module_copy: ModuleCopy
    example: Example
    context: MixerContext | None
    dtype: torch.dtype
    routes: Routes | None
    """None runs the class's own forward pass, on the plain routes."""

    def results(self, counted: Tensor | None) -> Results:
        return self.module_copy.differentiate(self._forward, self._inputs(), self.routes or PLAIN, self.dtype, counted)

    def choices(self) -> Tensor | None:
        """Run the forward pass alone, and return each token's experts in rising order. A dense layer gives None."""
        precision = autocast(self.module_copy.device, self.dtype is torch.bfloat16)
        with self.module_copy.filled(self.dtype), using(self.routes or PLAIN), precision, collecting_choices() as found:
            self._forward(self._inputs().requires_grad_())
        return torch.cat(found).sort().values if found else None

    def _inputs(self) -> Tensor:
        hidden = self.example.args[0]
        values = random_values(*hidden.shape, device=hidden.device)
        return values if self.dtype is torch.float32 else values.to(hidden.dtype)

    def _forward(self, inputs: Tensor) -> Tensor:
        layer, arguments = self.module_copy.module, (self.example.args[1:], self.example.kwargs)
        args, kwargs = widened(arguments) if self.dtype is torch.float32 else map_tensors(Tensor.detach, arguments)
        with following(self.context):
            if self.routes is None:
                output = type(layer).forward(layer, inputs, *args, **kwargs)
            else:
                output = layer(inputs, *args, **kwargs)
        return output[0] if isinstance(output, tuple | list) else output


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _routed_alike(exact: Tensor, others: list[Tensor | None], hidden: Tensor) -> Tensor:
    """Mark the tokens that go to the same experts in every pass. Rounding is expected to send a few elsewhere."""
    same = torch.stack([own == exact for own in others if own is not None])
    alike = same.all(dim=0).all(dim=-1).view(-1, *hidden.shape[:2]).all(dim=0)
    if alike.float().mean() < _LEAST_ROUTED_ALIKE:
        raise Disagreement("it sends nearly every token to other experts")
    return alike.view(*alike.shape, *[1] * (hidden.ndim - 2))
