"""A model on its ranks: the gradient of a step, the loss of a held-out set, a generated answer."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from app.batching.batcher import Batcher
from app.batching.microbatch import MicroBatch
from app.batching.steps import BatchSettings, Step, epoch_steps
from app.config import Config, Precision
from app.data.corpus import Corpus
from app.messages import warn
from app.model.building import build_model
from app.model.check import check_at_start, probe_documents
from app.model.costs import estimate_costs
from app.model.scorer import Route, Scorer
from app.model.tuning import speed_up
from app.model.vocabulary import NewTokens
from app.model.weights import Weights
from app.training.mesh import Mesh, accumulating, count_shards, distribute, evaluating

# Records that evaluation lays out together. Their number does not change the result.
_EVAL_RECORDS = 1024


class Engine:
    """Every rank makes the same calls, in the same order."""

    def __init__(self, model: PreTrainedModel, config: Config, mesh: Mesh, pad_id: int, weights: Weights = ()) -> None:
        self.mesh = mesh
        shards = count_shards(config.parallel, mesh.size, mesh.machines)
        self.sharded = shards > 1
        self.batcher = Batcher(config.collator, pad_id, mesh.dp, mesh.cp, estimate_costs(model.config))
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

    def prefetched(self, corpus: Corpus, steps: Iterable[Step]) -> Iterator[tuple[Step, list[MicroBatch]]]:
        """Each step with this rank's micro-batches. The next are laid out while the caller computes these."""
        remaining = iter(steps)

        def lay_out() -> tuple[Step, list[MicroBatch]] | None:
            step = next(remaining, None)
            if step is None:
                return None
            return step, self.batcher.micro_batches(corpus, step, self.mesh.dp_rank, self.mesh.cp_rank)

        with ThreadPoolExecutor(1) as background:
            coming = background.submit(lay_out)
            while current := coming.result():
                coming = background.submit(lay_out)
                yield current

    def backward(self, batches: Sequence[MicroBatch], supervised: int, tokens: int = 1) -> Tensor:
        """Leave the gradient of a step's mean loss on the parameters. The counts are the whole step's.

        Returns that loss, the number of tokens computed and the balancing loss, on the device: the host does
        not wait for them.
        """
        totals = torch.zeros(3, dtype=torch.float64, device=self.mesh.device)
        for batch in batches:
            with accumulating(self._wrapped, last=batch is batches[-1]):
                loss, balance = self._wrapped(batch.to(self.mesh.device))
                # The wrapper takes the mean over ranks, where the step needs their sum.
                size = self.mesh.size
                (loss * (size / supervised) + balance * (size * self._balance_weight / tokens)).backward()
            totals[0] += loss.detach().double() / supervised
            totals[1] += batch.input_ids.numel()
            totals[2] += balance.detach().double() / tokens
        return self.mesh.total(totals)

    def summed_loss(self, corpus: Corpus) -> float:
        """The loss summed over the supervised tokens of every record, each counted once."""
        total = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        steps = epoch_steps(corpus, BatchSettings(records=_EVAL_RECORDS, shuffle=False), epoch=1)
        with evaluating(self.scorer):
            for _, batches in self.prefetched(corpus, steps):
                for batch in batches:
                    total += self.scorer(batch.to(self.mesh.device), each=True).losses.sum()
        return self.mesh.total(total).item()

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
