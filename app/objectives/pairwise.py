"""Preference objectives build on this module, which hides the batch layout so that each writes only its formula."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.batching.microbatch import moved
from app.batching.sampler import Step
from app.data.corpus import Corpus
from app.model.freezing import without_dropout
from app.objectives.base import Floats, Objective, SampleResults, SetupContext, record_weights
from app.objectives.forward_pass import ForwardPass

REWARD_METRICS = dict.fromkeys(["reward_margin", "reward_accuracy", "reward_chosen"], 0.0)
"""These are the terms of `reward_metrics`, with their coefficients."""


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    return {"reward_margin": chosen - rejected, "reward_accuracy": chosen > rejected, "reward_chosen": chosen}


@dataclass(frozen=True)
class Pairs:
    """`Pairs` holds one pass's pairs, or larger groups. Tensors are [group_size, groups], chosen side first."""

    scores: Tensor
    """These are a reward model's scores, or a language model's log-probabilities."""
    corpus: Corpus
    sample_ids: NDArray[np.int64]

    @property
    def log_probabilities(self) -> Tensor:
        """Return each side's log-probability, summed over its supervised tokens."""
        return self.scores

    @property
    def lengths(self) -> Tensor:
        """Return the number of supervised tokens of each side."""
        return self.look_up(self.corpus.supervised)

    def field(self, name: str) -> Tensor:
        """Return each pair's value in one of the objective's `fields`."""
        return moved(torch.from_numpy(self.corpus.field(name, self.sample_ids[0])), self.scores.device)

    def look_up(self, by_sample: NDArray[Any]) -> Tensor:
        """Return each side's value from an array that has a value for every sample of the corpus."""
        return moved(torch.from_numpy(by_sample[self.sample_ids]), self.scores.device)


class PairwiseObjective(Objective):
    """A subclass with a larger `group_size` takes records that are each a `Group` of that many answers."""

    group_size = 2
    uses_weights = True

    @abstractmethod
    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        """Return one value per pair for each term that `weights` names."""

    def counts(self, step: Step) -> Mapping[str, float]:
        return dict.fromkeys(self.weights, float(record_weights(step.corpus, step.units).sum()))

    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        ids = forward.sample_ids
        scores = forward.scores()[:, 0] if self.scores_samples else forward.log_probabilities()
        sides = np.stack([np.flatnonzero(ids % self.group_size == side) for side in range(self.group_size)])
        by_side = scores[moved(torch.from_numpy(sides), scores.device)]
        terms = self.terms(Pairs(by_side, forward.step.corpus, ids[sides]))
        weights = moved(torch.from_numpy(record_weights(forward.step.corpus, ids[sides[0]])), by_side.device)
        return {name: forward.once_per_cp_group((values.double() * weights).sum()) for name, values in terms.items()}

    def record_results(self, corpus: Corpus, results: SampleResults) -> dict[str, NDArray[Any]]:
        scores = results.head[:, 0] if self.scores_samples else -results.losses
        ids = np.arange(len(scores)).reshape(-1, self.group_size).T
        pairs = Pairs(torch.from_numpy(scores[ids]), corpus, ids)
        terms = self.terms(pairs)
        own = {name: self.per_pair(name, terms[name], pairs).double().numpy() for name in self.weights}
        loss = np.sum([weight * own[name] for name, weight in self.weights.items() if weight], axis=0)
        return own | {"loss": loss, "loss_weight": record_weights(corpus, ids[0])}

    def per_pair(self, name: str, values: Tensor, pairs: Pairs) -> Tensor:
        """Return a term's mean for each pair alone. Override this if `counts` is not the number of pairs."""
        return values


class ReferencedPairs(PairwiseObjective):
    """A subclass compares the model with a reference, which is the weights that the run began from."""

    uses_reference = True
    references: Mapping[str, Floats] = {}

    def set_up(self, context: SetupContext) -> None:
        without_dropout(context.model)  # otherwise the policy would differ from the reference by chance
        self.references = context.reference_log_probabilities()

    def gains(self, pairs: Pairs) -> Tensor:
        """Return how much each side's log-probability exceeds the reference's."""
        return pairs.log_probabilities - pairs.look_up(self.references[pairs.corpus.digest])
