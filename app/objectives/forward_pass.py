"""One rank's forward pass over some micro-batches, which is how an objective reaches the model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from app.batching.microbatch import MicroBatch
from app.batching.sampler import Step
from app.model.forward import ModelWithLoss, Reduction
from app.parallel.collectives import ContextGroup


class ForwardPass:
    """Under context parallelism, a rank has only some of each sample's tokens."""

    def __init__(self, model: ModelWithLoss, step: Step, batches: Sequence[MicroBatch], cp: ContextGroup) -> None:
        self._model, self._batches, self._cp = model, batches, cp
        self.step = step
        self.sample_ids = np.array([sample for batch in batches for sample in batch.sample_ids], dtype=np.int64)
        """The pass's samples, by their indices in `step.corpus`. There may be none."""
        self.computed_tokens = sum(batch.input_ids.numel() for batch in batches)
        self.aux_loss = torch.zeros((), device=batches[0].input_ids.device)
        self._scores: tuple[Tensor, Tensor] | None = None

    def cross_entropy(self, reduction: Reduction = "sum") -> Tensor:
        """Run the model. Gives the loss of this rank's supervised tokens: their plain or weighted sum, or each."""
        losses, self.aux_loss, correct = self._model(*self._batches, reduction=reduction)
        if correct is None:
            return losses
        self._scores = losses, correct
        if reduction == "none":
            return losses
        return (losses * self._weights() if reduction == "weighted_sum" else losses).sum()

    def own_log_probabilities(self) -> Tensor:
        """Run the model. For each of `sample_ids`, the log-probability of the supervised tokens on this rank."""
        return self._by_sample(-self.cross_entropy("none"))

    def sample_scores(self) -> Tensor:
        """In evaluation, for this rank's tokens of each sample: their loss, their weighted loss, and the right ones."""
        if self._scores is None:
            self.cross_entropy()
        assert self._scores is not None
        losses, correct = self._scores
        return self._by_sample(torch.stack([losses, losses * self._weights(), correct], dim=1))

    def _weights(self) -> Tensor:
        targets = [batch.targets for batch in self._batches]
        return torch.cat([torch.ones_like(own.tokens) if own.weights is None else own.weights for own in targets])

    def _by_sample(self, values: Tensor) -> Tensor:
        """From a row for each target."""
        first, samples = 0, []
        for batch in self._batches:
            samples.append(batch.targets.samples + first)
            first += len(batch.sample_ids)
        totals = values.new_zeros(len(self.sample_ids), *values.shape[1:], dtype=torch.float64)
        return totals.index_add(0, torch.cat(samples), values.double())

    def log_probabilities(self) -> Tensor:
        """Run the model. For each of `sample_ids`, the log-probability of all of its supervised tokens.

        Each rank of a CP group gets the whole value, with the gradient of its own tokens. Pass a sum that is made
        from these through `once_per_cp_group`.
        """
        own = self.own_log_probabilities()
        whole = own.detach().clone()
        if len(self.sample_ids):
            self._cp.all_reduce_sum(whole)
        return whole + (own - own.detach())

    def once_per_cp_group(self, value: Tensor) -> Tensor:
        """For a value that all ranks of a CP group have, and that will be summed over them.

        Each rank keeps 1/cp of the value, and all of its gradient, which already covers only its own tokens.
        """
        return value - value.detach() * (1 - 1 / self._cp.size)
