"""The objective's loss and metrics on held-out data, with token accuracy and each record's own loss."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.batching.microbatch import moved
from app.batching.sampler import Step, epoch_steps
from app.config.batches import BatchSettings
from app.data.corpus import Corpus
from app.objectives.forward_pass import ForwardPass
from app.objectives.pairwise import PairwiseObjective
from app.progress import ProgressBar
from app.training.engine import Engine
from app.training.evaluation.base import Evaluation, pooled

# Records that are laid out together. Their number does not change the result.
_RECORDS = 1024
_SCORES = 3  # the columns of ForwardPass.sample_scores

Floats = NDArray[np.float64]


def held_out_steps(corpus: Corpus) -> Iterator[Step]:
    return epoch_steps(corpus, BatchSettings(records=_RECORDS, shuffle=False), epoch=1)


@dataclass(frozen=True)
class LossEvaluator:
    """Over all held-out records, each counted once, and over each set that has a name."""

    engine: Engine
    held_out: dict[str, Corpus]

    def __call__(self) -> Evaluation:
        found, totals = Evaluation(), {}
        for name, corpus in self.held_out.items():
            terms, (losses, weighted_losses, correct) = self._measure(corpus)
            answers = range(0, len(corpus.lengths), 2 if corpus.paired else 1)  # of a pair, the chosen side
            accuracy = [[correct[answers].sum()], [corpus.count_supervised(answers)]]
            totals[name] = np.concatenate([terms, accuracy], axis=1)
            for record, loss in enumerate(self._record_losses(corpus, losses, weighted_losses)):
                found.records[name, record] = {"loss": loss}
        for suffix, (sums, counts) in pooled(totals).items():
            *means, token_accuracy = (sums / counts).tolist()
            metrics = self.engine.metrics(means) | {"token_accuracy": token_accuracy}
            found.metrics |= {f"eval_{metric}{suffix}": value for metric, value in metrics.items()}
        return found

    def _measure(self, corpus: Corpus) -> tuple[Floats, Floats]:
        """The sums and counts of the objective's terms, and the scores of each sample."""
        engine, terms = self.engine, len(self.engine.objective.weights)
        totals, scores = np.zeros((2, terms)), np.zeros((len(corpus.lengths), _SCORES))
        steps = list(held_out_steps(corpus))
        with engine.evaluating(), ProgressBar("Evaluating", len(steps), passing=True, shown=engine.mesh.is_main) as bar:
            for rank_step in bar.over(engine.prefetched(steps)):
                samples = np.unique(rank_step.step.samples)
                of_pass = functools.partial(self._pass_sums, samples)
                sums = engine.sum_passes(rank_step, terms + _SCORES * len(samples), of_pass)
                totals += [sums[:terms], rank_step.counts]
                scores[samples] = np.reshape(sums[terms:], (-1, _SCORES))
        return totals, scores.T

    def _pass_sums(self, samples: NDArray[np.int64], forward: ForwardPass) -> Tensor:
        terms = self.engine.term_sums(forward)
        places = moved(torch.from_numpy(np.searchsorted(samples, forward.sample_ids)), terms.device)
        scores = terms.new_zeros(len(samples), _SCORES).index_add_(0, places, forward.sample_scores())
        return torch.cat([terms, scores.flatten()])

    def _record_losses(self, corpus: Corpus, losses: Floats, weighted_losses: Floats) -> list[float]:
        if isinstance(objective := self.engine.objective, PairwiseObjective):
            return objective.pair_losses(corpus, -losses).tolist()
        samples = map(corpus.samples_of, range(len(corpus)))
        return [float(weighted_losses[own].sum()) / corpus.total_weight(own) for own in samples]
