"""A model on its ranks: from a step to its gradient, or to any other sum over its micro-batches.

Every rank derives the whole step, so each term's divisor is known before the first forward pass. Each pass's sums are
scaled by those divisors and differentiated, and the gradients add up to that of the step's loss in any layout.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from app.batching.batcher import Batcher
from app.batching.microbatch import moved
from app.batching.sampler import Step
from app.config import Config
from app.config.execution import Execution, Failure
from app.config.routes import Routes
from app.messages import warn
from app.model.forward import ModelWithLoss
from app.model.kernels.candidates import Candidates
from app.model.kernels.switch import using
from app.model.proofs.prover import Prover
from app.objectives import Objective
from app.objectives.forward_pass import ForwardPass
from app.parallel.collectives import ContextGroup
from app.parallel.grad_norm import squared_norm_share
from app.parallel.mesh import Mesh
from app.parallel.parallelize import Parallelized
from app.prefetch import one_ahead
from app.training.passes import Batches, run_passes


@dataclass(frozen=True)
class RankStep:
    """One rank's part of a step. The counts are the whole step's."""

    step: Step
    passes: Sequence[Batches]
    """What each backward pass covers: one micro-batch, or the two padded sides of some pairs."""
    counts: Sequence[float]
    """The divisor of each of the objective's terms."""
    tokens: int
    supervised: int
    budget: int
    """For which the passes were laid out."""


@dataclass
class Engine:
    """Every rank makes the same calls, in the same order. app/training/build.py makes one."""

    loss_model: ModelWithLoss
    parallel: Parallelized
    mesh: Mesh
    cp: ContextGroup
    batcher: Batcher
    objective: Objective
    aux_loss_weight: float
    execution: Execution
    candidates: Candidates
    prover: Prover
    on_fallback: Callable[[], None] | None = None

    @property
    def model(self) -> PreTrainedModel:
        return self.loss_model.model

    @property
    def routes(self) -> Routes:
        """These are the fastest candidates, until the start-up check has settled them."""
        return Routes(**self.execution.routes)

    def configure(self, execution: Execution) -> None:
        """Take other settings from the next pass on."""
        self.execution, self.batcher = execution, self.batcher.with_budget(execution.memory.max_tokens)
        self.loss_model.layers.configure(execution.memory, execution.compile)

    def prefetched(self, steps: Iterable[Step]) -> Iterator[RankStep]:
        """The next step is laid out while the caller computes this one."""
        return one_ahead(map(self._lay_out, steps))

    def backward(self, rank_step: RankStep) -> dict[str, float]:
        """Leave the gradient of the step's loss on the parameters, and return the step's metrics."""
        # The objective's terms, and then the auxiliary loss.
        weights = np.array([*self.objective.weights.values(), self.aux_loss_weight])
        divisors = np.array([*rank_step.counts, rank_step.tokens], dtype=np.float64)
        scale = moved(torch.from_numpy(self.parallel.gradient_divisor * weights / divisors), self.mesh.device)

        def differentiate(forward: ForwardPass) -> Tensor:
            terms = self.term_sums(forward)
            sums = torch.cat([terms, forward.aux_loss.double()[None]])
            (sums @ scale).backward()
            return torch.cat([sums.detach(), sums.new_full([1], forward.computed_tokens)])

        def finish() -> list[Tensor]:
            self.parallel.finish_gradients()
            norm = squared_norm_share(self.loss_model, self.parallel.gradient_copies)
            return [norm[None], *self.loss_model.expert_load.take_counts(self.mesh.device)]

        totals = self.sum_passes(rank_step, len(weights) + 1, differentiate, finish)
        sums, (computed_tokens, squared_norm, *expert_counts) = totals[: len(weights)], totals[len(weights) :]
        *means, aux_loss = (sums / divisors).tolist()
        metrics = self.metrics(means)
        if self.aux_loss_weight:
            metrics["balance_loss"] = aux_loss
        metrics |= self.loss_model.expert_load.metrics(expert_counts)
        return metrics | {"computed_tokens": int(computed_tokens), "grad_norm": math.sqrt(squared_norm)}

    def term_sums(self, forward: ForwardPass) -> Tensor:
        """In the order of the objective's weights."""
        sums = self.objective.sums(forward)
        return torch.stack([sums[name].double() for name in self.objective.weights])

    def metrics(self, means: Sequence[float]) -> dict[str, float]:
        """Each term's mean under its name, and their weighted sum as the loss."""
        weights = self.objective.weights
        terms = dict(zip(weights, means, strict=True))
        loss = sum(weight * terms[name] for name, weight in weights.items() if weight)
        return {"loss": loss} | {name: mean for name, mean in terms.items() if name != "loss"}

    def sum_passes(
        self,
        rank_step: RankStep,
        size: int,
        of_pass: Callable[[ForwardPass], Tensor],
        finish: Callable[[], list[Tensor]] = list,
    ) -> list[float]:
        """The sum of `size` values over a step's passes on all ranks, then the ranks' sum of what `finish` gives.

        If a rank fails in a way that the execution has a fallback for, all ranks fall back and start the step again.
        """
        while True:
            if rank_step.budget != self.batcher.config.budget:
                rank_step = self._lay_out(rank_step.step)
            sums, failure = self._own_sums(rank_step, size, of_pass)
            failed = torch.tensor([failure is kind for kind in Failure], dtype=torch.float64)
            own = torch.cat([moved(failed, self.mesh.device), sums, *finish()])
            totals = self.mesh.all_reduce_sum(own).tolist()  # the only time in a step that the host waits for the GPU
            failures = [kind for kind, ranks in zip(Failure, totals, strict=False) if ranks]
            if not failures:
                return totals[len(Failure) :]
            self._fall_back(failures[0])

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.loss_model.eval()
        try:
            with torch.no_grad(), using(self.routes):
                yield
        finally:
            self.loss_model.train()

    def as_config(self) -> Config:
        """Return the run's settings with all that has been chosen so far, for config.yaml."""
        return replace(self.candidates.config, collator=self.batcher.config).with_execution(self.execution).as_config()

    def _lay_out(self, step: Step) -> RankStep:
        corpus, batcher = step.corpus, self.batcher  # which a fallback may replace while this thread works
        self.objective.check_weights(corpus)
        counts = self.objective.counts(step)
        return RankStep(
            step=step,
            passes=batcher.passes(step, self.mesh.dp_rank, self.mesh.cp_rank),
            counts=[counts[name] for name in self.objective.weights],
            tokens=int(corpus.lengths[list(step.samples)].sum()),
            supervised=corpus.count_supervised(step.samples),
            budget=batcher.config.budget,
        )

    def _own_sums(
        self, rank_step: RankStep, size: int, of_pass: Callable[[ForwardPass], Tensor]
    ) -> tuple[Tensor, Failure | None]:
        device = self.mesh.device
        sums = torch.zeros(size, dtype=torch.float64, device=device)
        survivable = [kind for kind in Failure if self.parallel.can_recover and self.execution.after(kind)]

        def add(batches: Batches) -> None:
            on_device = [batch.to(device) for batch in batches]
            sums.add_(of_pass(ForwardPass(self.loss_model, rank_step.step, on_device, self.cp)))

        with using(self.routes):
            return sums, run_passes(rank_step.passes, add, self.parallel, self.cp.log, survivable)

    def _fall_back(self, failure: Failure) -> None:
        before, after = self.execution, self.execution.after(failure)
        assert after is not None
        self.configure(after)
        self.loss_model.zero_grad()
        if self.mesh.is_main:
            changed = [override for override in after.overrides() if override not in before.overrides()]
            warn(f"A rank {failure.value}. Retrying the step, and continuing, with {' '.join(changed)}.")
            if self.on_fallback is not None:
                self.on_fallback()
