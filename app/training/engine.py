"""The engine runs a model on its ranks, to compute a step's gradient or any other sum over the step's micro-batches.

Every rank derives the whole step, so each term's divisor is known before the first forward pass. Each pass's sums are
scaled by those divisors and differentiated, and the gradients add up to that of the step's loss in any layout.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from app.background import one_ahead
from app.batching.batcher import Batcher
from app.batching.microbatch import MicroBatch, moved
from app.batching.sampler import Step
from app.config.execution import Execution, Failure, Routes
from app.data.corpus import Corpus
from app.data.sample import Sample
from app.generation.local import LocalGenerator
from app.messages import warn
from app.model.forward import ModelWithLoss
from app.model.heads import ObjectiveHead
from app.model.kernels.candidates import Candidates
from app.model.kernels.matmul import product
from app.model.kernels.switch import using
from app.model.proofs.prover import Prover
from app.model.traits import ModelTraits
from app.model.weights.reading import gathered
from app.objectives import Objective
from app.objectives.forward_pass import ForwardPass
from app.parallel.collectives import ContextGroup
from app.parallel.mesh import Mesh
from app.parallel.parallelize import Parallelized, squared_norm_share
from app.training.job import Setup
from app.training.passes import Batches, run_passes

_DECODING_THREADS = 4


@dataclass(frozen=True)
class RankStep:
    """`passes` is one rank's part of a step, while the counts cover the whole step on all ranks."""

    step: Step
    passes: Sequence[Batches] = ()
    """Each backward pass covers one micro-batch or, under `bshd`, one for each side of some groups."""
    counts: Sequence[float] = ()
    """Each of the objective's terms is divided by its count."""
    tokens: int = 0
    supervised: int = 0
    budget: int = 0
    """The passes were laid out for this token budget. It is 0 before they are laid out."""
    any_length: bool = False
    """The samples are an objective's own, and may be longer than the collator's rows."""


@dataclass
class Engine:
    """Every rank makes the same calls, in the same order. app/training/build.py builds the engine."""

    setup: Setup
    loss_model: ModelWithLoss
    parallel: Parallelized
    mesh: Mesh
    cp: ContextGroup
    batcher: Batcher
    candidates: Candidates
    prover: Prover
    frozen: Mapping[str, "FrozenEngine"] = field(default_factory=dict)
    on_fallback: Callable[[], None] | None = None

    @property
    def objective(self) -> Objective:
        return self.setup.objective

    @property
    def execution(self) -> Execution:
        return self.setup.execution

    @property
    def model(self) -> PreTrainedModel:
        return self.loss_model.model

    @property
    def routes(self) -> Routes:
        """Return the current routes, which are the fastest candidates until the start-up check has settled them."""
        return Routes(**self.execution.routes)

    @property
    def generator(self) -> LocalGenerator:
        return LocalGenerator(self.loss_model, self.mesh, self.computing, self.batcher.pad_id, self.setup.processor)

    def choose(self, **changes: Any) -> None:
        """Change some fields of the execution record, from the next pass on."""
        self.configure(replace(self.execution, **changes))

    def configure(self, execution: Execution) -> None:
        before, self.setup = self.execution, replace(self.setup, execution=execution)
        self.batcher = replace(self.batcher, config=self.setup.collator)
        self.loss_model.configure(self.setup.forward_options)
        if (execution.memory, execution.compile) != (before.memory, before.compile):
            self.loss_model.layers.configure(execution.memory, execution.compile)

    def prefetched(self, steps: Iterable[Step]) -> Iterator[RankStep]:
        """Lay out each step's micro-batches in the background, while the caller computes the step before it."""
        return one_ahead(map(self._lay_out, steps))

    def with_pixels(self, batch: MicroBatch) -> MicroBatch:
        """Decode and process the images that this rank encodes."""
        if batch.images is None or (processor := self.setup.processor) is None:
            return batch
        with ThreadPoolExecutor(_DECODING_THREADS) as threads:
            pixels = tuple(threads.map(processor.pixels, batch.images.encoded))
        return replace(batch, images=replace(batch.images, pixels=pixels))

    def backward(self, rank_step: RankStep) -> dict[str, float]:
        """Leave the gradient of the step's loss on the parameters, and return the step's metrics."""
        # The coefficients and divisors list the objective's terms first, and then the auxiliary loss.
        aux_loss_weight = self.setup.config.objective.balance_weight
        coefficients = np.array([*self.objective.weights.values(), aux_loss_weight])
        divisors = np.array([count or np.inf for count in (*rank_step.counts, rank_step.tokens)], dtype=np.float64)
        scale = moved(torch.from_numpy(self.parallel.gradient_divisor * coefficients / divisors), self.mesh.device)

        def differentiate(forward: ForwardPass) -> Tensor:
            terms = self.term_sums(forward)
            sums = torch.cat([terms, forward.aux_loss.double()[None]])
            (sums @ scale).backward()
            return torch.cat([sums.detach(), sums.new_full([1], forward.computed_tokens)])

        def finish() -> list[Tensor]:
            self.parallel.finish_gradients()
            norm = squared_norm_share(self.loss_model, self.parallel.gradient_copies)
            return [norm[None], *self.loss_model.expert_load.take_counts(self.mesh.device)]

        self.objective.before_passes(rank_step.step, self.score_samples)
        totals = self.sum_passes(rank_step, len(coefficients) + 1, differentiate, finish)
        sums, (computed_tokens, squared_norm, *expert_counts) = totals[: len(coefficients)], totals[len(coefficients) :]
        metrics = self.metrics(sums[:-1], rank_step.counts)
        if aux_loss_weight:
            metrics["balance_loss"] = sums[-1] / rank_step.tokens
        metrics |= self.loss_model.expert_load.metrics(expert_counts)
        return metrics | {"computed_tokens": int(computed_tokens), "grad_norm": math.sqrt(squared_norm)}

    def term_sums(self, forward: ForwardPass) -> Tensor:
        """Return the pass's sum for each of the objective's terms, in the order of `objective.weights`."""
        sums = self.objective.sums(forward)
        return torch.stack([sums[name].double() for name in self.objective.weights])

    def metrics(self, sums: Sequence[float], counts: Sequence[float]) -> dict[str, float]:
        """Return the mean of each term that has a count, and the weighted sum of those means as the loss."""
        weights = self.objective.weights
        terms = {name: float(own / count) for name, own, count in zip(weights, sums, counts, strict=True) if count}
        loss = sum(weights[name] * mean for name, mean in terms.items() if weights[name])
        return {"loss": loss} | {name: mean for name, mean in terms.items() if name != "loss"}

    def score_samples(self, samples: Sequence[Sample], frozen: str | None = None) -> NDArray[np.float64]:
        """Return each sample's log-probability. An objective gets this method as its `SampleScorer`."""
        engine, indices = self if frozen is None else self.frozen[frozen].engine, tuple(range(len(samples)))
        if not samples:
            return np.zeros(0)
        return engine.log_probabilities(RankStep(Step(Corpus.of_samples(samples), indices, indices), any_length=True))

    def log_probabilities(self, rank_step: RankStep) -> NDArray[np.float64]:
        """Return the log-probability of each of the step's distinct samples, in the order of their indices."""
        samples, times = np.unique(rank_step.step.samples, return_counts=True)  # a blend may repeat one

        def of_pass(forward: ForwardPass) -> Tensor:
            own = forward.own_log_probabilities()
            places = moved(torch.from_numpy(np.searchsorted(samples, forward.sample_ids)), own.device)
            return own.new_zeros(len(samples)).index_add_(0, places, own)

        with self.evaluating():
            return self.sum_passes(rank_step, len(samples), of_pass) / times

    def sum_passes(
        self,
        rank_step: RankStep,
        size: int,
        of_pass: Callable[[ForwardPass], Tensor],
        finish: Callable[[], list[Tensor]] = list,
    ) -> list[float]:
        """Sum the `size` values of `of_pass` over all passes and ranks, and append the ranks' sum of `finish()`.

        If a rank fails in a way that the execution has a fallback for, all ranks fall back and start the step again.
        """
        while True:
            if rank_step.budget != self.batcher.config.budget:
                rank_step = self._with_passes(rank_step)
            sums, failure = self._own_sums(rank_step, size, of_pass)
            failed = torch.tensor([failure is kind for kind in Failure], dtype=torch.float64)
            own = torch.cat([moved(failed, self.mesh.device), sums, *finish()])
            totals = self.mesh.all_reduce_sum(own).tolist()  # the only time in a step that the host waits for the GPU
            failures = [kind for kind, ranks in zip(Failure, totals, strict=False) if ranks]
            if not failures:
                return totals[len(Failure) :]
            self._fall_back(failures[0])

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Use this context to call the model outside a step's passes. It turns gradients off."""
        with self.evaluating(), self.parallel.computing():
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.loss_model.training
        self.loss_model.eval()
        try:
            with torch.no_grad(), using(self.routes):
                yield
        finally:
            self.loss_model.train(was_training)

    def _lay_out(self, step: Step) -> RankStep:
        corpus = step.corpus
        self.objective.check_weights(corpus)
        counts = self.objective.counts(step)
        tokens, supervised = int(corpus.lengths[list(step.samples)].sum()), corpus.count_supervised(step.samples)
        divisors = [counts[name] for name in self.objective.weights]
        return self._with_passes(RankStep(step, (), divisors, tokens, supervised))

    def _with_passes(self, rank_step: RankStep) -> RankStep:
        batcher = self.batcher  # a fallback may replace it while the prefetching thread works
        batcher = batcher.without_fixed_rows() if rank_step.any_length else batcher
        passes = batcher.passes(rank_step.step, self.mesh.dp_rank, self.mesh.cp_rank)
        passes = [list(map(self.with_pixels, batches)) for batches in passes]
        return replace(rank_step, passes=passes, budget=batcher.config.budget)

    def _own_sums(
        self, rank_step: RankStep, size: int, of_pass: Callable[[ForwardPass], Tensor]
    ) -> tuple[Tensor, Failure | None]:
        device = self.mesh.device
        sums = torch.zeros(size, dtype=torch.float64, device=device)
        survivable = [kind for kind in Failure if self.parallel.can_recover and self.execution.after(kind)]

        def add(batches: Batches) -> None:
            on_device = [batch.to(device) for batch in batches]
            sums.add_(of_pass(ForwardPass(self.loss_model, rank_step.step, on_device, self.cp, self.frozen)))

        engines = (self, *(frozen.engine for frozen in self.frozen.values()))
        with using(self.routes):
            return sums, run_passes(rank_step.passes, add, [(own.parallel, own.cp.log) for own in engines], survivable)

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


class FrozenEngine:
    """This runs one of the objective's frozen models. Every rank holds its output layer whole, even under FSDP."""

    def __init__(self, engine: Engine) -> None:
        self.engine, traits = engine, ModelTraits(engine.model)
        self._weight = gathered(traits.head.weight)
        self._bias = None if traits.head_bias is None else gathered(traits.head_bias)
        engine.loss_model.eval()

    def __call__(self, batches: Batches) -> Callable[[slice], Tensor]:
        model = self.engine.loss_model
        with self.engine.evaluating():
            hidden = model(*batches, reduction=None, head=ObjectiveHead(lambda states, _: states, True)).of_head
        hidden = hidden.to(self._weight.dtype)
        return lambda rows: model.transform.apply_(product(hidden[rows], self._weight, self._bias).float())
