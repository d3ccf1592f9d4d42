"""The base of objectives on preference pairs. It hides the layout, so a subclass writes only its formula."""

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
from app.objectives.base import Objective
from app.objectives.forward_pass import ForwardPass


@dataclass(frozen=True)
class Pairs:
    """Those of one forward pass. Tensors are [2, pairs]: the chosen sides, then the rejected ones."""

    log_probabilities: Tensor
    """Of each side's supervised tokens, summed."""
    corpus: Corpus
    sample_ids: NDArray[np.int64]

    @property
    def lengths(self) -> Tensor:
        """The number of supervised tokens."""
        return self.look_up(self.corpus.supervised)

    def look_up(self, by_sample: NDArray[Any]) -> Tensor:
        """From an array with a value for each sample of the corpus."""
        return moved(torch.from_numpy(by_sample[self.sample_ids]), self.log_probabilities.device)


class PairwiseObjective(Objective):
    group_size = 2
    uses_weights = True

    @abstractmethod
    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        """For each name in `weights`, a value for each pair."""

    def counts(self, step: Step) -> Mapping[str, float]:
        return dict.fromkeys(self.weights, float(_pair_weights(step.corpus, list(step.samples[::2])).sum()))

    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        ids, log_probabilities = forward.sample_ids, forward.log_probabilities()
        sides = np.stack([np.flatnonzero(ids % 2 == side) for side in (0, 1)])  # a chosen sample's index is even
        by_side = log_probabilities[moved(torch.from_numpy(sides), log_probabilities.device)]
        terms = self.terms(Pairs(by_side, forward.step.corpus, ids[sides]))
        weights = moved(torch.from_numpy(_pair_weights(forward.step.corpus, ids[sides[0]])), by_side.device)
        return {name: forward.once_per_cp_group((values.double() * weights).sum()) for name, values in terms.items()}

    def pair_losses(self, corpus: Corpus, log_probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of each of a corpus's pairs alone, from the log-probability of each of its samples."""
        ids = np.arange(len(log_probabilities)).reshape(-1, 2).T
        pairs = Pairs(torch.from_numpy(log_probabilities[ids]), corpus, ids)
        terms = self.terms(pairs)
        return np.sum(
            [weight * self.per_pair(name, terms[name], pairs).numpy() for name, weight in self.weights.items()], 0
        )

    def per_pair(self, name: str, values: Tensor, pairs: Pairs) -> Tensor:
        """A term for each pair alone, for an objective whose `counts` are not the number of pairs."""
        return values


def _pair_weights(corpus: Corpus, samples: Any) -> NDArray[np.float64]:
    """All tokens of a pair have its record's weight."""
    return corpus.total_weights[samples] / corpus.supervised[samples]
