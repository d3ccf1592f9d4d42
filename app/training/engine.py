"""A model on its ranks: the gradient of a step, the loss of a held-out set, a generated answer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from app.batching.batcher import Batcher
from app.batching.microbatch import MicroBatch, moved
from app.batching.steps import BatchSettings, Step, epoch_steps
from app.config import Config, Objective, Precision
from app.data.corpus import Corpus
from app.messages import warn
from app.model.building import build_model
from app.model.check import check_at_start, probe_documents
from app.model.costs import estimate_costs
from app.model.scorer import Route, Scorer
from app.model.tuning import speed_up, without_dropout
from app.model.vocabulary import NewTokens
from app.model.weights import Weights
from app.prefetch import one_ahead
from app.training import objectives
from app.training.mesh import Mesh, accumulating, count_shards, distribute, evaluating

# Records that evaluation lays out together. Their number does not change the result.
_EVAL_RECORDS = 1024


@dataclass(frozen=True)
class Work:
    """A step as one rank does it. The counts are the whole step's."""

    step: Step
    passes: Sequence[Sequence[MicroBatch]]
    """What each backward pass covers: one micro-batch, or the two padded sides of some pairs."""
    counts: Sequence[int]
    tokens: int
    supervised: int


def held_out_steps(corpus: Corpus) -> Iterator[Step]:
    return epoch_steps(corpus, BatchSettings(records=_EVAL_RECORDS, shuffle=False), epoch=1)


class Engine:
    """Every rank makes the same calls, in the same order."""

    def __init__(self, model: PreTrainedModel, config: Config, mesh: Mesh, pad_id: int, weights: Weights = ()) -> None:
        self.mesh = mesh
        shards = count_shards(config.parallel, mesh.size, mesh.machines)
        self.sharded = shards > 1
        self.batcher = Batcher(config.collator, pad_id, mesh.dp, mesh.cp, estimate_costs(model.config))
        self.objective: objectives.Objective = objectives.CrossEntropy()
        if config.objective.name is Objective.dpo:
            self.objective = objectives.Preference(config.objective, mesh)
            without_dropout(model)  # or the policy would differ from the reference by chance
        bf16 = config.train.precision is Precision.bf16
        self.scorer = Scorer(model, Route.of(config), bf16, mesh.cp_group).train()
        speed_up(model, mesh.device, bf16, config.train.compile)
        self._wrapped = distribute(self.scorer, mesh, shards, weights)
        self._balance_weight = config.objective.balance_weight

    @classmethod
    def load(cls, config: Config, mesh: Mesh, pad_id: int, tokens: NewTokens) -> "Engine":
        torch.manual_seed(config.train.seed)  # every rank draws the same initial weights
        model, weights = build_model(config, tokens, count_shards(config.parallel, mesh.size, mesh.machines) > 1)
        return cls(model, config, mesh, pad_id, weights)

    def check(self, corpus: Corpus, longest: int) -> None:
        documents = probe_documents([corpus.sample(index) for index in range(min(len(corpus.lengths), 4))])
        with evaluating(self.scorer):
            probe = check_at_start(self.scorer, self.batcher, documents, self.mesh.cp_rank, longest, self.mesh.total)
        if self.mesh.is_main:
            for obstacle in self.scorer.observed.obstacles:
                warn(f"varlen_attn does not support {obstacle}; attention runs one segment at a time.")
        if self.mesh.size > 2 and not self.sharded:
            # DDP regroups its buckets after its first backward pass, which changes the order of a sum over
            # three or more ranks. Were that pass a step, a resumed run would round differently.
            with torch.compiler.set_stance("force_eager"):
                self._wrapped(probe).losses.backward()
            self.scorer.zero_grad()

    def prefetched(self, steps: Iterable[Step]) -> Iterator[Work]:
        """The next step is laid out while the caller computes this one."""

        def lay_out(step: Step) -> Work:
            corpus = step.corpus
            passes = self.batcher.passes(step, self.mesh.dp_rank, self.mesh.cp_rank)
            tokens = int(corpus.lengths[list(step.samples)].sum())
            return Work(step, passes, self.objective.counts(step), tokens, corpus.count_supervised(step.samples))

        return one_ahead(map(lay_out, steps))

    def backward(self, work: Work) -> Tensor:
        """Leave the gradient of the step's loss on the parameters.

        Returns what `figures` reads, on the device: the host does not wait for it.
        """
        mesh = self.mesh
        divisors = np.array([*work.counts, work.tokens], dtype=np.float64)
        # The wrapper takes the mean over ranks, where the step needs their sum.
        factors = mesh.size * np.array([*self.objective.weights, self._balance_weight]) / divisors
        scale, divisor = (moved(torch.from_numpy(values), mesh.device) for values in (factors, divisors))
        totals = scale.new_zeros(len(scale) + 1)
        for batches in work.passes:
            with accumulating(self._wrapped, last=batches is work.passes[-1]):
                terms, balance = self.objective.sums(self._wrapped, work.step, [b.to(mesh.device) for b in batches])
                sums = torch.cat([terms.double(), balance.double()[None]])
                (sums @ scale).backward()
            totals[:-1] += sums.detach() / divisor
            totals[-1] += sum(batch.input_ids.numel() for batch in batches)
        return mesh.total(totals)

    def figures(self, totals: Tensor) -> dict[str, float]:
        *means, balance, computed = totals.tolist()
        balancing = {"balance_loss": balance} if self._balance_weight else {}
        return self._named(means) | balancing | {"computed_tokens": int(computed)}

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
        with evaluating(self.scorer):
            ids = torch.tensor(prompt, device=self.mesh.device)
            return self.scorer.generate(ids, settings, in_step=self.sharded).tolist()

    def _sums_and_counts(self, corpus: Corpus) -> NDArray[np.float64]:
        device, counts = self.mesh.device, np.zeros(len(self.objective.weights))
        sums = torch.zeros(len(counts), dtype=torch.float64, device=device)
        with evaluating(self.scorer):
            for work in self.prefetched(held_out_steps(corpus)):
                counts += work.counts
                for batches in work.passes:
                    sums += self.objective.sums(self.scorer, work.step, [batch.to(device) for batch in batches])[0]
        return np.stack([self.mesh.total(sums).cpu().numpy(), counts])

    def _named(self, means: Sequence[float]) -> dict[str, float]:
        loss = sum(weight * mean for weight, mean in zip(self.objective.weights, means, strict=True) if weight)
        return {"loss": loss, **self.objective.figures(means)}
