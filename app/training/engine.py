"""A model on its ranks: the gradient of a step, the loss of a held-out set, a generated answer."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from app.batching.batcher import Batcher
from app.batching.microbatch import moved
from app.batching.sampler import BatchSettings, Step, epoch_steps
from app.config import Config, Objective, Precision
from app.config.execution import Execution, Failure
from app.data.corpus import Corpus
from app.messages import warn
from app.model.build import build_model
from app.model.check import check_at_start, probe_documents
from app.model.costs import estimate_costs
from app.model.forward import ForwardOptions, ModelWithLoss
from app.model.tuning import speed_up, without_dropout
from app.model.vocabulary import NewTokens
from app.model.weights import Weights
from app.objectives import base as objectives
from app.parallel.collectives import CollectiveLog, ContextGroup
from app.parallel.mesh import Mesh
from app.parallel.parallelize import count_shards, parallelize, squared_norm_share
from app.prefetch import one_ahead
from app.training.passes import Batches, run_passes

# Records that evaluation lays out together. Their number does not change the result.
_EVAL_RECORDS = 1024


@dataclass(frozen=True)
class RankStep:
    """A step as one rank does it. The counts are the whole step's."""

    step: Step
    passes: Sequence[Batches]
    """What each backward pass covers: one micro-batch, or the two padded sides of some pairs."""
    counts: Sequence[int]
    tokens: int
    supervised: int
    budget: int
    """For which the passes were laid out."""


def held_out_steps(corpus: Corpus) -> Iterator[Step]:
    return epoch_steps(corpus, BatchSettings(records=_EVAL_RECORDS, shuffle=False), epoch=1)


class Engine:
    """Every rank makes the same calls, in the same order."""

    def __init__(self, model: PreTrainedModel, config: Config, mesh: Mesh, pad_id: int, weights: Weights = ()) -> None:
        self.mesh = mesh
        shards = count_shards(config.parallel, mesh.size, mesh.machines)
        self.sharded = shards > 1
        self.batcher = Batcher(config.collator, pad_id, mesh.dp, mesh.cp, estimate_costs(model.config))
        self._log = CollectiveLog()
        cp = ContextGroup(mesh.cp, mesh.cp_group, self._log)
        self.objective: objectives.Objective = objectives.CrossEntropy()
        if config.objective.name is Objective.dpo:
            self.objective = objectives.Preference(config.objective, cp)
            without_dropout(model)  # or the policy would differ from the reference by chance
        bf16 = config.train.precision is Precision.bf16
        self.loss_model = ModelWithLoss(model, ForwardOptions.of(config), bf16, cp.all_to_all).train()
        speed_up(model, mesh.device, bf16)
        self.use(Execution.given(config))
        self._parallel = parallelize(self.loss_model, mesh, shards, weights, self._log)
        self._aux_loss_weight = config.objective.balance_weight

    @classmethod
    def load(cls, config: Config, mesh: Mesh, pad_id: int, tokens: NewTokens) -> "Engine":
        torch.manual_seed(config.train.seed)  # every rank draws the same initial weights
        model, weights = build_model(config, tokens, count_shards(config.parallel, mesh.size, mesh.machines) > 1)
        return cls(model, config, mesh, pad_id, weights)

    def use(self, execution: Execution, on_fallback: Callable[[Execution], None] = lambda _: None) -> None:
        """Run the next steps in this way. `on_fallback` is told if one of its fallbacks takes over."""
        self.execution, self._on_fallback = execution, on_fallback
        collator = replace(self.batcher.collator, max_tokens=execution.memory.max_tokens)
        self.batcher = replace(self.batcher, collator=collator)
        self.loss_model.layers.configure(execution.memory.activation_checkpointing, execution.compile)

    def check(self, corpus: Corpus, longest: int) -> None:
        documents = probe_documents([corpus.sample(index) for index in range(min(len(corpus.lengths), 4))])
        with self.evaluating(), self._parallel.computing():
            check_at_start(
                self.loss_model, self.batcher, documents, self.mesh.cp_rank, longest, self.mesh.all_reduce_sum
            )
        if self.mesh.is_main:
            for obstacle in self.loss_model.observed.obstacles:
                warn(f"varlen_attn does not support {obstacle}; attention runs one segment at a time.")

    def prefetched(self, steps: Iterable[Step]) -> Iterator[RankStep]:
        """The next step is laid out while the caller computes this one."""
        return one_ahead(map(self._lay_out, steps))

    def backward(self, work: RankStep) -> dict[str, float]:
        """Leave the gradient of the step's loss on the parameters, and return the step's metrics."""
        device, parallel = self.mesh.device, self._parallel
        divisors = np.array([*work.counts, work.tokens], dtype=np.float64)
        factors = parallel.gradient_divisor * np.array([*self.objective.weights, self._aux_loss_weight]) / divisors
        scale = moved(torch.from_numpy(factors), device)

        def differentiate(batches: Batches) -> Tensor:
            terms, balance = self.objective.sums(self.loss_model, work.step, batches)
            sums = torch.cat([terms.double(), balance.double()[None]])
            (sums @ scale).backward()
            return torch.cat([sums.detach(), sums.new_full([1], sum(batch.input_ids.numel() for batch in batches))])

        def finish() -> list[Tensor]:
            parallel.finish_gradients()
            return [squared_norm_share(self.loss_model, parallel.gradient_copies)[None]]

        *sums, computed, squared_norm = self.sum_passes(work, len(divisors) + 1, differentiate, finish)
        *means, balance = (sums / divisors).tolist()
        balancing = {"balance_loss": balance} if self._aux_loss_weight else {}
        return self._named(means) | balancing | {"computed_tokens": int(computed), "grad_norm": math.sqrt(squared_norm)}

    def sum_passes(
        self, work: RankStep, size: int, of_pass: Callable[[Batches], Tensor], finish: Callable[[], list[Tensor]] = list
    ) -> list[float]:
        """The sum of `size` values over a step's passes on all ranks, then the ranks' sum of what `finish` gives.

        If a rank fails in a way that the execution has a fallback for, all ranks fall back and start the step again.
        """
        while True:
            if work.budget != self.batcher.collator.budget:
                work = self._lay_out(work.step)
            sums, failure = self._own_sums(work, size, of_pass)
            failed = torch.tensor([failure is kind for kind in Failure], dtype=torch.float64)
            own = torch.cat([moved(failed, self.mesh.device), sums, *finish()])
            totals = self.mesh.all_reduce_sum(
                own
            ).tolist()  # the one place in a step where the host waits for the device
            failures = [kind for kind, ranks in zip(Failure, totals, strict=False) if ranks]
            if not failures:
                return totals[len(Failure) :]
            self._fall_back(failures[0])

    def evaluate(self, held_out: dict[str, Corpus]) -> dict[str, float]:
        """The figures of all held-out records, each counted once, and those of each set that has a name."""
        found = {name: self._sums_and_counts(corpus) for name, corpus in held_out.items()}
        sets = {"": np.sum(list(found.values()), axis=0)} if found else {}
        sets |= {f"/{name}": both for name, both in found.items() if name}
        return {
            f"eval_{figure}{suffix}": value
            for suffix, (sums, counts) in sets.items()
            for figure, value in self._named((sums / counts).tolist()).items()
        }

    def generate(self, prompt: Sequence[int], limit: int, stop_ids: Sequence[int]) -> list[int]:
        """Greedy continuation. Only the main rank is sure to get it."""
        if not (self.sharded or self.mesh.is_main):
            return []
        settings = GenerationConfig(
            max_new_tokens=limit,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=list(stop_ids) or None,
            pad_token_id=self.batcher.pad_id,
        )
        with self.evaluating(), self._parallel.computing():
            ids = torch.tensor(prompt, device=self.mesh.device)
            return self.loss_model.generate(ids, settings, in_step=self.sharded).tolist()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.loss_model.eval()
        with torch.no_grad():
            yield
        self.loss_model.train()

    def _lay_out(self, step: Step) -> RankStep:
        corpus, batcher = step.corpus, self.batcher  # which a fallback may replace while this thread works
        passes = batcher.passes(step, self.mesh.dp_rank, self.mesh.cp_rank)
        tokens, supervised = int(corpus.lengths[list(step.samples)].sum()), corpus.count_supervised(step.samples)
        return RankStep(step, passes, self.objective.counts(step), tokens, supervised, batcher.collator.budget)

    def _own_sums(
        self, work: RankStep, size: int, of_pass: Callable[[Batches], Tensor]
    ) -> tuple[Tensor, Failure | None]:
        device = self.mesh.device
        sums = torch.zeros(size, dtype=torch.float64, device=device)
        survivable = [kind for kind in Failure if self._parallel.can_recover and self.execution.after(kind)]

        def add(batches: Batches) -> None:
            sums.add_(of_pass([batch.to(device) for batch in batches]))

        return sums, run_passes(work.passes, add, self._parallel, self._log, survivable)

    def _fall_back(self, failure: Failure) -> None:
        before, after = self.execution, self.execution.after(failure)
        assert after is not None
        self.loss_model.zero_grad()
        self.use(after, self._on_fallback)
        if self.mesh.is_main:
            changed = [text for text in after.overrides().values() if text not in before.overrides().values()]
            warn(f"A rank {failure.value}. Taking the same step again, and going on, with {' '.join(changed)}.")
        self._on_fallback(after)

    def _sums_and_counts(self, corpus: Corpus) -> NDArray[np.float64]:
        size = len(self.objective.weights)
        found = np.zeros((2, size))
        with self.evaluating():
            for work in self.prefetched(held_out_steps(corpus)):
                found += [self.sum_passes(work, size, functools.partial(self._terms, work.step)), work.counts]
        return found

    def _terms(self, step: Step, batches: Batches) -> Tensor:
        return self.objective.sums(self.loss_model, step, batches)[0]

    def _named(self, means: Sequence[float]) -> dict[str, float]:
        loss = sum(weight * mean for weight, mean in zip(self.objective.weights, means, strict=True) if weight)
        return {"loss": loss, **self.objective.figures(means)}
