"""This module measures how evenly an MoE's tokens go to its experts, as a metric and as an auxiliary loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from app.messages import UserError
from app.model.traits import ModelTraits, expert_count

_choices: list[Tensor] | None = None


@torch.library.custom_op("spanloom::reported", mutates_args=())
def reported(chosen: Tensor) -> Tensor:
    """Return a copy of the experts that each token goes to, and pass them out of any compiled graph on the way."""
    if _choices is not None:
        _choices.append(chosen.clone())
    return chosen.clone(memory_format=torch.contiguous_format)


reported.register_fake(lambda chosen: chosen.new_empty(chosen.shape))


@contextmanager
def collecting_choices() -> Iterator[list[Tensor]]:
    """Collect the [tokens, top_k] choices of a forward pass, layer by layer, and in a tiled layer tile by tile."""
    global _choices
    _choices = []
    try:
        yield _choices
    finally:
        _choices = None


class ExpertLoad:
    """A position counts once for each sample that uses it, so neither padding nor prefix sharing changes the result."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._sizes = [expert_count(experts) for experts in ModelTraits(model).experts.values()]
        self._counts: dict[int, Tensor] = {}

    @contextmanager
    def counting(self, uses: Tensor) -> Iterator[None]:
        """Count each expert's tokens in the enclosed forward pass. Evaluation and recomputed layers do not count."""
        with collecting_choices() as choices:
            yield
        uses, tokens = uses.flatten(), 0
        if not torch.is_grad_enabled() or sum(map(len, choices)) != len(self._sizes) * len(uses):
            return
        for chosen in choices:
            layer, start = divmod(tokens, len(uses))
            if layer not in self._counts:
                self._counts[layer] = uses.new_zeros(self._sizes[layer])
            own_uses = uses[start : start + len(chosen)].repeat_interleave(chosen.shape[-1])
            self._counts[layer].index_add_(0, chosen.flatten(), own_uses)
            tokens += len(chosen)

    def take_counts(self, device: torch.device) -> list[Tensor]:
        """Return this rank's tokens per expert for each layer, counted since the last call."""
        counts, self._counts = self._counts, {}
        return [counts.get(at, torch.zeros(size, device=device)).double() for at, size in enumerate(self._sizes)]

    def metrics(self, counts: Sequence[float]) -> dict[str, float]:
        """Return the largest ratio of an expert's tokens to its layer's mean, given the counts of all ranks."""
        layers = np.split(np.array(counts), np.cumsum(self._sizes)[:-1].astype(int))
        loads = [float(layer.max() / layer.mean()) for layer in layers if layer.any()]
        return {"expert_load": max(loads)} if loads else {}


def summed_aux_loss(router_logits: Sequence[Tensor] | None, uses: Tensor, chosen: int) -> Tensor:
    """Return a micro-batch's load-balancing loss, pooled over the layers as in transformers, times its token count.

    `router_logits` are [positions, experts] for each layer, and each token goes to `chosen` experts. A position
    counts once for each sample that `uses` it, so neither padding nor prefix sharing changes the result.
    """
    if not router_logits:
        raise UserError("This model does not return its router logits. Add objective.balance_weight=0.")
    weights = uses.float()
    experts = router_logits[0].shape[-1]
    picks, preferences = torch.zeros(2, experts, device=uses.device).unbind()
    for logits in router_logits:
        probabilities = logits.reshape(-1, experts).float().softmax(dim=-1)
        picked = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(chosen).indices, 1)
        picks, preferences = picks + weights @ picked, preferences + weights @ probabilities
    return experts * (picks @ preferences) / (len(router_logits) ** 2 * weights.sum().clamp(min=1))
