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

    @abstractmethod
    def terms(self, pairs: Pairs) -> Mapping[str, Tensor]:
        """For each name in `weights`, a value for each pair."""

    def counts(self, step: Step) -> Mapping[str, int]:
        return dict.fromkeys(self.weights, len(step.records))

    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        ids, log_probabilities = forward.sample_ids, forward.log_probabilities()
        sides = np.stack([np.flatnonzero(ids % 2 == side) for side in (0, 1)])  # a chosen sample's index is even
        by_side = log_probabilities[moved(torch.from_numpy(sides), log_probabilities.device)]
        terms = self.terms(Pairs(by_side, forward.step.corpus, ids[sides]))
        return {name: forward.once_per_cp_group(values.double().sum()) for name, values in terms.items()}
