"""An objective reaches the model through a `ForwardPass`, which is one rank's pass over some micro-batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from app.batching.microbatch import MicroBatch, moved
from app.batching.sampler import Step
from app.model.forward import ModelWithLoss, Reduction
from app.model.heads import ObjectiveHead
from app.parallel.collectives import ContextGroup

FrozenModel = Callable[[Sequence[MicroBatch]], Callable[[slice], Tensor]]
"""A `FrozenModel` runs on a pass's micro-batches, and returns a function from a slice of targets to their logits."""


@dataclass(frozen=True)
class TargetRows:
    """Each tensor has a row for each target whose logits or hidden state the objective's function is given."""

    tokens: Tensor
    weights: Tensor
    """The loss weights come from the data, and are 1 where it has none."""
    fields: Mapping[str, Tensor]
    """Each of the objective's `fields` is here, unless it is a `str`."""
    frozen_logits: Mapping[str, Tensor]
    """`from_logits` gives the fp32 logits of each of the objective's `frozen_models`."""


HeadFunction = Callable[[Tensor, TargetRows], Tensor]


class ForwardPass:
    """Under context parallelism, a rank has only some of each sample's tokens."""

    def __init__(
        self,
        model: ModelWithLoss,
        step: Step,
        batches: Sequence[MicroBatch],
        cp: ContextGroup,
        frozen: Mapping[str, FrozenModel],
    ) -> None:
        self._model, self._batches, self._cp, self._frozen = model, batches, cp, frozen
        self.step = step
        self.sample_ids = np.array([sample for batch in batches for sample in batch.sample_ids], dtype=np.int64)
        """The pass's samples have these indices in `step.corpus`. The array may be empty."""
        self.computed_tokens = sum(batch.input_ids.numel() for batch in batches)
        self.aux_loss = torch.zeros((), device=batches[0].input_ids.device)
        self._scores: tuple[Tensor, Tensor] | None = None
        self._of_head: Tensor | None = None

    def field(self, name: str) -> Tensor:
        """Return the value of one of the objective's `fields` for each of `sample_ids`."""
        return moved(torch.from_numpy(self.step.corpus.field(name, self.sample_ids)), self.aux_loss.device)

    def cross_entropy(self, reduction: Reduction = "sum") -> Tensor:
        """Run the model, and return the loss of this rank's targets: the plain sum, the weighted sum, or per token."""
        losses, self.aux_loss, correct, _ = self._model(*self._batches, reduction=reduction)
        if correct is None:
            return losses
        self._scores = losses, correct
        if reduction == "none":
            return losses
        return (losses * self._weights() if reduction == "weighted_sum" else losses).sum()

    def from_logits(self, function: HeadFunction) -> Tensor:
        """Run the model, and return the function's result for each of this rank's targets.

        The function gets fp32 logits of shape [targets, vocabulary], a chunk at a time, and returns a value or a row
        of values for each. The backward pass calls it again, and differentiates it only with respect to the logits.
        """
        return self._with_head(function, reads_hidden=False)

    def summed_from_logits(self, function: HeadFunction) -> Tensor:
        """Return the sum of the rows of `from_logits`, at less cost, since the backward pass repeats nothing.

        The function returns a row for each target. Only its first value is differentiated, and the others are metrics.
        """
        return self._with_head(function, reads_hidden=False, is_summed=torch.is_grad_enabled()).double().sum(dim=0)

    def scores(self) -> Tensor:
        """Run a model that scores samples, and return [samples, labels]. Each CP rank gets all of them.

        Pass a sum that is made from these through `once_per_cp_group`.
        """
        return self.over_cp_group(self.by_sample(self.from_logits(lambda scores, _: scores)))

    def from_hidden(self, function: HeadFunction) -> Tensor:
        """Run the model, and return the function's result for the last hidden states at this rank's targets."""
        return self._with_head(function, reads_hidden=True)

    def _with_head(self, function: HeadFunction, reads_hidden: bool, is_summed: bool = False) -> Tensor:
        frozen = {} if reads_hidden else {name: model(self._batches) for name, model in self._frozen.items()}
        weights = self._weights()
        tokens = torch.cat([batch.targets.tokens for batch in self._batches])
        numeric = [name for name, kind in self.step.corpus.spec.fields.items() if kind is not str]
        fields = {name: self.field(name)[self._target_samples] for name in numeric}

        def on_rows(values: Tensor, rows: slice) -> Tensor:
            own_fields = {name: own[rows] for name, own in fields.items()}
            frozen_logits = {name: logits_of(rows) for name, logits_of in frozen.items()}
            return function(values, TargetRows(tokens[rows], weights[rows], own_fields, frozen_logits))

        reduction = None if torch.is_grad_enabled() else "none"  # evaluation also reports each sample's cross-entropy
        found = self._model(*self._batches, reduction=reduction, head=ObjectiveHead(on_rows, reads_hidden, is_summed))
        self._of_head = None if torch.is_grad_enabled() else found.of_head
        self.aux_loss = found.aux
        self._scores = None if found.correct is None else (found.cross_entropy, found.correct)
        return found.of_head

    def own_log_probabilities(self) -> Tensor:
        """Run the model, and return the log-probability of this rank's supervised tokens of each of `sample_ids`."""
        return self.by_sample(-self.cross_entropy("none"))

    def sample_scores(self) -> Tensor:
        """In evaluation, return a row for each sample, summed over this rank's targets.

        The row has the loss, the weighted loss, the correct predictions, and any values of the objective's own head.
        """
        weights = self._weights()
        if self._scores is None and not self._model.is_scorer:
            self.cross_entropy()
        losses, correct = self._scores or (torch.zeros_like(weights),) * 2
        own = [] if self._of_head is None else [self._of_head[..., None].flatten(1)]
        return self.by_sample(torch.column_stack([losses, losses * weights, correct, *own]))

    def _weights(self) -> Tensor:
        targets = [batch.targets for batch in self._batches]
        return torch.cat([torch.ones_like(own.tokens) if own.weights is None else own.weights for own in targets])

    @functools.cached_property
    def _target_samples(self) -> Tensor:
        """Return the sample that each target belongs to, as an index into `sample_ids`."""
        firsts = np.cumsum([0, *(len(batch.sample_ids) for batch in self._batches)]).tolist()
        return torch.cat([batch.targets.samples + first for batch, first in zip(self._batches, firsts, strict=False)])

    def by_sample(self, values: Tensor) -> Tensor:
        """Sum a tensor that has a row for each of this rank's targets into one with a row for each of `sample_ids`."""
        totals = values.new_zeros(len(self.sample_ids), *values.shape[1:], dtype=torch.float64)
        return totals.index_add(0, self._target_samples, values.double())

    def log_probabilities(self) -> Tensor:
        """Run the model, and return the log-probability of all supervised tokens of each of `sample_ids`."""
        return self.over_cp_group(self.own_log_probabilities())

    def over_cp_group(self, own: Tensor) -> Tensor:
        """Sum a tensor that has a row for each of `sample_ids` over the ranks that share those samples.

        Each rank gets the whole value, with the gradient of its own tokens. Pass a sum that is made from such values
        through `once_per_cp_group`.
        """
        whole = own.detach().clone()
        if len(self.sample_ids):
            self._cp.all_reduce_sum(whole)
        return whole + (own - own.detach())

    def once_per_cp_group(self, value: Tensor) -> Tensor:
        """Scale a value that every rank of a CP group holds, so that a sum over the ranks counts it once.

        Each rank keeps 1/cp of the value, and all of its gradient, which already covers only its own tokens.
        """
        return value - value.detach() * (1 - 1 / self._cp.size)
