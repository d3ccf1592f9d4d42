"""An objective is a weighted sum of means over a step.

It gives each term's divisor for the whole step, and one forward pass's part of each term's sum. The engine scales the
sums, adds them up over passes and ranks, logs the means and evaluates them on held-out data.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from app.batching.sampler import Step
from app.config import DatasetConfig, DatasetKind, ModelConfig, ObjectiveConfig
from app.config.scores import detail_name
from app.config.validation.keys import first_changed
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.fields import LABEL
from app.data.sample import Sample, SampleSpec
from app.messages import UserError
from app.objectives.forward_pass import ForwardPass

Floats = NDArray[np.float64]

_WHAT_KINDS_HOLD = {
    DatasetKind.preference: "preference pairs",
    DatasetKind.feedback: "answers that are labelled desirable or not",
    DatasetKind.labelled: "texts that are labelled with a class",
}


@dataclass(frozen=True)
class SampleResults:
    """Each array has a row for each sample of a held-out corpus, summed over the sample's targets."""

    losses: Floats
    """This is the cross-entropy, which is 0 for a model that scores samples."""
    weighted_losses: Floats
    head: Floats
    """The columns are the values of the objective's own function, or the model's scores. There may be none."""


class SetupContext(Protocol):
    """An objective's `set_up` gets this context. No checkpoint is loaded yet, so the weights are the original ones."""

    @property
    def model(self) -> PreTrainedModel: ...

    @property
    def max_length(self) -> int:
        """Return the most tokens that a sample of the objective's own making may have."""

    def reference_log_probabilities(self) -> Mapping[str, Floats]:
        """Return the log-probability of each sample that the run will reach, by corpus digest and then sample index."""

    def reference_scorer(self, samples_of: Callable[[Step], Sequence[Sample]]) -> Callable[[Sequence[Sample]], Floats]:
        """Score the samples that the objective makes of each step ahead, and return a function that looks them up."""


class SampleScorer(Protocol):
    def __call__(self, samples: Sequence[Sample], frozen: str | None = None) -> Floats:
        """Return each sample's log-probability, without gradients, under the trained model or a `frozen` one."""


class Objective(ABC):
    """The constructor's parameters are the objective's settings, with their defaults. The constructor checks them."""

    built_from: ObjectiveConfig
    """`build_objective` sets this, with the default of each setting filled in."""
    fields: Mapping[str, type] = {}
    """The objective reads these columns of each record, each as a float, an int, a bool or a str."""
    field_defaults: Mapping[str, Any] = {}
    """A record that lacks one of these fields gets this value, and is no bad record."""
    dataset_kind: ClassVar[DatasetKind | None] = None
    """If this is set, data of any other kind is refused."""
    frozen_models: Mapping[str, str | ModelConfig] = {}
    """Each value is the hub id or folder of a model that is loaded beside the trained one, and is never trained."""
    logit_copies: int = 0
    """The function for `from_logits` holds this many fp32 copies of its logits at once. The planner counts them."""
    group_size: int = 1
    """This many samples are scored together, such as 2 for preference pairs."""
    bidirectional: ClassVar[bool] = False
    """Set this if `with_spans` gives samples any bidirectional spans."""
    can_generate: ClassVar[bool] = True
    """Clear this if transformers' `generate`, which is causal, would not read a prompt as training did."""
    scores_samples: ClassVar[bool] = False
    """Set this to train a `...ForSequenceClassification`, whose scores `ForwardPass.scores` returns."""
    score_labels: Sequence[str] = ()
    """Such a model gives each sample a score for each of these labels."""
    predicts_classes: ClassVar[bool] = False
    """Set this if `record_results` has a `label` and a `predicted`. Evaluation then makes a confusion matrix."""
    uses_reference: ClassVar[bool] = False
    """Set this if `set_up` asks for the reference's log-probabilities. The dry run counts that pass in its time."""
    extra_passes: ClassVar[float] = 0
    """`before_passes` scores this many times a step's tokens. The dry run counts them in its time."""
    uses_weights: ClassVar[bool] = False
    """Set this if `sums` and `counts` apply the records' loss weights. Otherwise weighted data is refused."""

    weights: Mapping[str, float] = {"loss": 1.0}
    """Each term has this coefficient in the loss. All terms are logged, so a term with coefficient 0 is a metric."""

    @property
    def evaluated(self) -> list[str]:
        """Return the names of the objective's held-out metrics."""
        names = ["loss", *self.weights] + ["token_accuracy"] * (not self.scores_samples)
        if self.predicts_classes:
            of_classes = (detail_name(score, label) for label in self.score_labels for score in ("precision", "recall"))
            names += ["macro_f1", *of_classes]
        return list(dict.fromkeys(names))

    @property
    def generation_obstacle(self) -> str | None:
        """Return a clause that says why the trained model cannot generate answers, if it cannot."""
        if self.scores_samples:
            return "a reward model or a classifier generates no text"
        return None if self.can_generate else "transformers' `generate` cannot read a prompt bidirectionally"

    def settled(self, data: Data, base_labels: Sequence[str] | None) -> Mapping[str, Any]:
        """Return the settings of a scoring objective that follow from the data, and from a trained head's labels."""
        return {}

    def describe(self, corpus: Corpus) -> str | None:
        """Return what the user should know about the training data before the run, such as its labels' balance."""
        return None

    def set_up(self, context: SetupContext) -> None:  # noqa: B027
        """Every rank calls this at each start of the run, including a resumed one."""

    def before_passes(self, step: Step, score: SampleScorer) -> None:  # noqa: B027
        """Every rank calls this before a step's passes, in evaluation too. All must `score` the same samples."""

    def check_dataset(self, dataset: DatasetConfig) -> None:
        """Raise `UserError` if the objective cannot train on data with these settings."""
        if self.scores_samples and (key := first_changed(dataset, "train_on", "rendering")):
            raise UserError(f"dataset.{key} does not apply to a model that scores a whole text. Remove it.")

    def check_kinds(self, kinds: Collection[DatasetKind]) -> None:
        """Refuse sources of the wrong kind, and name the group to choose."""
        needed = DatasetKind.preference if self.group_size > 1 else self.dataset_kind
        if needed is not None and set(kinds) != {needed}:
            raise UserError(f"This objective trains on {_WHAT_KINDS_HOLD.get(needed, needed)}. Add dataset={needed}.")
        if DatasetKind.preference in kinds and self.group_size == 1:
            raise UserError(
                "Preference pairs need a preference objective. Add objective=dpo, or simpo, orpo, ipo or reward."
            )
        for kind, objective in ((DatasetKind.feedback, "kto"), (DatasetKind.labelled, "classify")):
            if kind in kinds and LABEL not in self.fields:
                raise UserError(f"This objective would ignore the labels of dataset={kind}. Add objective={objective}.")

    def check_weights(self, corpus: Corpus) -> None:
        if corpus.is_weighted and not self.uses_weights:
            raise UserError(
                f"The data has weights, and the objective {type(self).__name__} does not declare `uses_weights`. "
                "Remove them in a dataset.transform, or have the objective follow them."
            )

    def with_spans(self, sample: Sample, seed: int, epoch: int, eos: int | None) -> Sample:
        """Return the sample with its bidirectional spans. The result must depend only on the arguments."""
        return sample

    def sample_spec(self, seed: int, eos: int | None) -> SampleSpec:
        rule = functools.partial(_with_spans, self, seed, eos) if self.bidirectional else None
        return SampleSpec(self.group_size, dict(self.fields), rule, dict(self.field_defaults), self.scores_samples)

    def record_results(self, corpus: Corpus, results: SampleResults) -> dict[str, NDArray[Any]]:
        """Return each held-out record's `loss`, its `loss_weight` in the mean, and any other results of its own."""
        weights = np.array([corpus.total_weight(corpus.samples_of(record)) for record in range(len(corpus))])
        return {"loss": record_sums(corpus, results.weighted_losses) / weights, "loss_weight": weights}

    def __reduce__(self) -> tuple[Any, ...]:
        """A rank builds the objective again, since a class from the user's file cannot be unpickled."""
        from app.objectives import build_objective

        return build_objective, (self.built_from,)

    @abstractmethod
    def counts(self, step: Step) -> Mapping[str, float]:
        """Return each term's divisor for the whole step, such as its number of supervised tokens.

        A term whose divisor is 0 is left out of that step.
        """

    @abstractmethod
    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        """Return this rank's part of each term's sum for one pass. Every rank must make the same calls to the model."""


def require_setting(name: str, value: Any, is_valid: Callable[[Any], bool], advice: str) -> None:
    """Refuse a setting that is not a number, or not a valid one."""
    if type(value) not in (int, float) or not is_valid(value):
        raise UserError(f"objective.{name} is {value!r}. Set it {advice}.")


def require_positive(**settings: Any) -> None:
    for name, value in settings.items():
        require_setting(name, value, lambda number: 0 < number < math.inf, "to a positive number")


def record_weights(corpus: Corpus, samples: Iterable[int]) -> Floats:
    """Return the loss weight of each sample's record, for samples whose tokens all have that weight."""
    indices = np.fromiter(samples, dtype=np.int64)
    return corpus.total_weights[indices] / corpus.supervised[indices]


def record_sums(corpus: Corpus, by_sample: NDArray[Any]) -> NDArray[Any]:
    """Sum an array that has a row for each sample of the corpus into one with a row for each record."""
    return np.add.reduceat(by_sample, [corpus.samples_of(record).start for record in range(len(corpus))])


def _with_spans(objective: Objective, seed: int, eos: int | None, sample: Sample, epoch: int) -> Sample:
    return objective.with_spans(sample, seed, epoch, eos)
