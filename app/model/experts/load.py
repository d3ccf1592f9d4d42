"""How evenly the router spreads a step's tokens over the experts."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from app.model.traits import ModelTraits, expert_count


class ExpertLoad:
    """A position counts once for each sample that uses it, so neither padding nor prefix sharing changes the result."""

    def __init__(self, model: PreTrainedModel) -> None:
        layers = list(ModelTraits(model).experts.values())
        self._sizes = [expert_count(experts) for experts in layers]
        self._counts: dict[int, Tensor] = {}
        self._uses: Tensor | None = None
        for number, experts in enumerate(layers):
            experts.register_forward_pre_hook(functools.partial(self._count, number), with_kwargs=True)

    @contextmanager
    def counting(self, uses: Tensor) -> Iterator[None]:
        """Around a forward pass. Evaluation and recomputed layers do not count."""
        self._uses = uses.flatten() if torch.is_grad_enabled() else None
        try:
            yield
        finally:
            self._uses = None

    def take_counts(self, device: torch.device) -> list[Tensor]:
        """This rank's, for each layer, since the last call."""
        counts, self._counts = self._counts, {}
        return [counts.get(at, torch.zeros(size, device=device)).double() for at, size in enumerate(self._sizes)]

    def metrics(self, counts: Sequence[float]) -> dict[str, float]:
        """From all ranks' counts: the busiest expert's tokens over its layer's mean, in the most uneven layer."""
        layers = np.split(np.array(counts), np.cumsum(self._sizes)[:-1].astype(int))
        loads = [float(layer.max() / layer.mean()) for layer in layers if layer.any()]
        return {"expert_load": max(loads)} if loads else {}

    @torch.compiler.disable
    def _count(self, layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        chosen = args[1] if len(args) > 1 else kwargs.get("top_k_index")
        if self._uses is None or chosen is None or chosen.shape[:-1] != self._uses.shape:
            return
        if layer not in self._counts:
            self._counts[layer] = self._uses.new_zeros(self._sizes[layer])
        self._counts[layer].index_add_(0, chosen.flatten(), self._uses.repeat_interleave(chosen.shape[-1]))
