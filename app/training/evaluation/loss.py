"""This module measures the objective's loss and metrics, token accuracy and each record's loss on held-out data."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from app.batching.microbatch import moved
from app.batching.sampler import Step, epoch_steps
from app.config.batches import BatchSettings
from app.data.corpus import Corpus
from app.objectives.base import Floats, SampleResults
from app.objectives.forward_pass import ForwardPass
from app.progress import ProgressBar
from app.training.engine import Engine, RankStep
from app.training.evaluation.base import Evaluation, pooled

# This many records are batched as one step. Only an objective that compares a step's records depends on it.
_RECORDS = 1024


def held_out_steps(corpus: Corpus) -> Iterator[Step]:
    return epoch_steps(corpus, BatchSettings(records=_RECORDS, shuffle=False), epoch=1)


@dataclass(frozen=True)
class LossEvaluator:
    """The metrics are reported over all held-out records, each counted once, and also for each named set."""

    engine: Engine
    held_out: dict[str, Corpus]

    def __call__(self) -> Evaluation:
        objective, found, totals = self.engine.objective, Evaluation(), {}
        classes: dict[str, list[tuple[str, str]]] = {}
        for name, corpus in self.held_out.items():
            terms, scores = self._measure(corpus)
            results = objective.record_results(corpus, SampleResults(scores[:, 0], scores[:, 1], scores[:, 3:]))
            answers = list(map(corpus.answers_of, range(len(corpus))))  # a pair counts by its chosen side
            correct = np.array([scores[own, 2].sum() for own in answers])
            tokens = np.array([corpus.count_supervised(own) for own in answers])
            totals[name] = np.concatenate([terms, [[correct.sum()], [tokens.sum()]]], axis=1)
            if not objective.scores_samples:
                results |= {"token_accuracy": correct / tokens, "supervised_tokens": tokens}
            if objective.predicts_classes:
                classes[name] = list(zip(results["label"].tolist(), results["predicted"].tolist(), strict=True))
            for record, values in enumerate(zip(*(own.tolist() for own in results.values()), strict=True)):
                found.records[name, record] = dict(zip(results, values, strict=True))
        for suffix, (sums, counts) in pooled(totals).items():
            metrics = self.engine.metrics(sums[:-1], counts[:-1])
            if not objective.scores_samples:
                metrics["token_accuracy"] = float(sums[-1] / counts[-1])
            found.metrics |= {f"eval_{metric}{suffix}": value for metric, value in metrics.items()}
        if classes:
            found.add_classes(classes)
        return found

    def _measure(self, corpus: Corpus) -> tuple[Floats, Floats]:
        """Return the sums and counts of the objective's terms, and each sample's row of `sample_scores`."""
        engine, totals, scores = self.engine, [], []
        steps = list(held_out_steps(corpus))
        bar = ProgressBar("Evaluating", len(steps), transient=True, shown=engine.mesh.is_main)
        with bar, engine.evaluating():
            for rank_step in bar.over(engine.prefetched(steps)):
                engine.objective.before_passes(rank_step.step, engine.score_samples)
                sums, own_scores = self._of_step(rank_step)
                totals.append([sums, rank_step.counts])
                scores.append(own_scores)
        samples = np.concatenate([np.unique(step.samples) for step in steps])
        return np.sum(totals, axis=0), np.concatenate(scores)[np.argsort(samples)]

    def _of_step(self, rank_step: RankStep) -> tuple[list[float], Floats]:
        """Return the step's sum of each term, and the scores of its samples in the order of their indices."""
        samples, terms = np.unique(rank_step.step.samples), len(rank_step.counts)
        places: list[np.ndarray] = []
        rows: list[Tensor] = []

        def of_pass(forward: ForwardPass) -> Tensor:
            sums = self.engine.term_sums(forward)
            rows.append(forward.sample_scores())
            places.append(np.searchsorted(samples, forward.sample_ids))
            return sums

        def all_rows() -> list[Tensor]:
            """Hand over the rows of one attempt at the step. After a failed one, the next starts with none."""
            index = moved(torch.from_numpy(np.concatenate(places)), rows[0].device)
            scores = rows[0].new_zeros(len(samples), rows[0].shape[1]).index_add_(0, index, torch.cat(rows))
            places.clear()
            rows.clear()
            return [scores.flatten()]

        sums = self.engine.sum_passes(rank_step, terms, of_pass, all_rows)
        return sums[:terms], np.reshape(sums[terms:], (len(samples), -1))
