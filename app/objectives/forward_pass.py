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

    def cross_entropy(self, reduction: Reduction = "sum") -> Tensor:
        """Run the model. Gives the loss of this rank's supervised tokens, summed or one for each."""
        # The summed loss takes its gradient during the forward pass, which evaluation has no use for.
        losses, self.aux_loss = self._model(*self._batches, reduction=reduction if torch.is_grad_enabled() else "none")
        return losses.sum() if reduction == "sum" else losses

    def own_log_probabilities(self) -> Tensor:
        """Run the model. For each of `sample_ids`, the log-probability of the supervised tokens on this rank."""
        losses, first, samples = self.cross_entropy("none"), 0, []
        for batch in self._batches:
            samples.append(batch.targets.samples + first)
            first += len(batch.sample_ids)
        totals = losses.new_zeros(len(self.sample_ids), dtype=torch.float64)
        return totals.index_add(0, torch.cat(samples), -losses.double())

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
