"""What an objective is: a weighted sum of means over a step.

An objective gives each term's divisor for the whole step, and one forward pass's part of each term's sum. The engine
scales the sums, adds them up over passes and ranks, logs the means and evaluates them on held-out data.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from app.batching.sampler import Step
from app.data.corpus import Corpus
from app.data.sample import Sample
from app.messages import UserError
from app.objectives.forward_pass import ForwardPass


class SetupContext(Protocol):
    """What an objective may use before step 1. No checkpoint is loaded yet, so the weights are the original ones."""

    @property
    def model(self) -> PreTrainedModel: ...

    def reference_log_probabilities(self) -> Mapping[str, NDArray[np.float64]]:
        """Of each sample that the run will reach, by its corpus's digest and then by its index."""


class Objective(ABC):
    """The constructor's parameters are the objective's settings in the config."""

    group_size: ClassVar[int] = 1
    """The samples that are scored together: 1, or 2 for preference pairs."""
    bidirectional: ClassVar[bool] = False
    """Whether `with_spans` gives samples any spans."""
    can_generate: ClassVar[bool] = True
    """Whether transformers' `generate`, which is causal, reads a prompt as training did."""
    uses_weights: ClassVar[bool] = False
    """Whether its sums and counts follow the records' weights. If not, weighted data is refused."""

    weights: Mapping[str, float] = {"loss": 1.0}
    """Each term's weight in the loss. All terms are logged, so one of weight 0 is a metric."""

    def set_up(self, context: SetupContext) -> None:  # noqa: B027
        """Called on every rank, at each start of the run."""

    def check_weights(self, corpus: Corpus) -> None:
        if corpus.is_weighted and not self.uses_weights:
            raise UserError(
                f"The data has weights, and the objective {type(self).__name__} does not declare `uses_weights`. "
                "Remove them in a dataset.transform, or have the objective follow them."
            )

    def with_spans(self, sample: Sample, seed: int, epoch: int, eos: int | None) -> Sample:
        """The sample with its bidirectional spans. The result may depend on nothing but the arguments."""
        return sample

    @abstractmethod
    def counts(self, step: Step) -> Mapping[str, float]:
        """What divides each term's sum over the whole step."""

    @abstractmethod
    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        """This rank's part of each term's sum, from one pass. Every rank must run the model alike."""
