"""`objective=kto` is Kahneman-Tversky Optimization (Ethayarajh et al., 2024). The reference is the original model.

An answer's reward is compared with a baseline, which estimates the KL divergence from the reference. That is taken over
the whole step and not over a micro-batch, so that it is the same in any layout.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from app.batching.microbatch import moved
from app.batching.sampler import Step
from app.config import DatasetKind
from app.data.corpus import Corpus
from app.data.fields import LABEL
from app.data.sample import Sample
from app.messages import warn
from app.model.freezing import without_dropout
from app.objectives.base import (
    Floats,
    Objective,
    SampleResults,
    SampleScorer,
    SetupContext,
    record_weights,
    require_positive,
)
from app.objectives.forward_pass import ForwardPass

# The paper advises that the desirable answers weigh this many times as much as the undesirable ones, in all.
_LEAST_BALANCE, _GREATEST_BALANCE = 1, 4 / 3
# A log-probability differs by less than this between micro-batches in fp32, so a smaller gain is none.
_ROUNDING = 1e-3


class Kto(Objective):
    dataset_kind = DatasetKind.feedback
    uses_weights = True
    uses_reference = True
    extra_passes = 1

    def __init__(self, beta: float = 0.1, desirable_weight: float = 1.0, undesirable_weight: float = 1.0) -> None:
        require_positive(beta=beta, desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)
        self._beta = beta
        self._desirable_weight = desirable_weight
        self._undesirable_weight = undesirable_weight
        self.fields = {LABEL: bool}
        metrics = ["kl_baseline", "reward_accuracy", "reward_desirable", "reward_undesirable"]
        self.weights = {"loss": 1.0} | dict.fromkeys(metrics, 0.0)
        self._known: dict[str, Floats] = {}
        """For each corpus, this has each sample's reference log-probability and the baseline of its last step."""

    def describe(self, corpus: Corpus) -> str:
        samples = range(len(corpus))
        labels, weights = corpus.field(LABEL, samples), record_weights(corpus, samples)
        text = f"{labels.sum():,} answers are desirable, and {(~labels).sum():,} undesirable."
        good, bad = weights[labels].sum(), weights[~labels].sum()
        if not (good and bad):
            warn("All answers have the same label, and KTO learns best from both kinds. Check dataset.columns.label.")
        elif not _LEAST_BALANCE <= round(self._desirable_weight * good / (self._undesirable_weight * bad), 2) <= 1.33:
            low, high = (ratio * bad / good * self._undesirable_weight for ratio in (_LEAST_BALANCE, _GREATEST_BALANCE))
            least, most = (good / bad / ratio * self._desirable_weight for ratio in (_GREATEST_BALANCE, _LEAST_BALANCE))
            text += (
                f" To even them out, set objective.desirable_weight from {low:.3g} to {high:.3g}, or "
                f"objective.undesirable_weight from {least:.3g} to {most:.3g}."
            )
        return text

    def set_up(self, context: SetupContext) -> None:
        without_dropout(context.model)  # otherwise the policy would differ from the reference by chance
        self._max_length = context.max_length
        self._reference = context.reference_scorer(lambda step: [*_samples(step), *self._mismatched(step)])

    def _mismatched(self, step: Step) -> list[Sample]:
        """Give each of the step's prompts the answer of the record before it. A lone record has no other answer."""
        samples = _samples(step)
        others = samples[-1:] + samples[:-1] if len(samples) > 1 else []
        return [_joined(own, other, self._max_length) for own, other in zip(samples, others, strict=False)]

    def before_passes(self, step: Step, score: SampleScorer) -> None:
        mismatched = self._mismatched(step)
        baseline = max(np.mean(score(mismatched) - self._reference(mismatched)), 0) if mismatched else 0
        if step.corpus.digest not in self._known:
            self._known[step.corpus.digest] = np.zeros((2, len(step.corpus.lengths)))
        references, baselines = self._known[step.corpus.digest]
        references[list(step.samples)] = self._reference(_samples(step))
        baselines[list(step.samples)] = baseline

    def counts(self, step: Step) -> Mapping[str, float]:
        labels, weights = step.corpus.field(LABEL, step.samples), record_weights(step.corpus, step.samples)
        by_label = {"reward_desirable": weights[labels].sum(), "reward_undesirable": weights[~labels].sum()}
        return dict.fromkeys(self.weights, weights.sum()) | by_label

    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        corpus, samples = forward.step.corpus, forward.sample_ids
        terms = self._terms(forward.log_probabilities(), corpus, samples)
        weights = moved(torch.from_numpy(record_weights(corpus, samples)), terms["loss"].device)
        return {name: forward.once_per_cp_group(values @ weights) for name, values in terms.items()}

    def _terms(self, log_probabilities: Tensor, corpus: Corpus, samples: NDArray[np.int64]) -> dict[str, Tensor]:
        known = torch.from_numpy(self._known[corpus.digest][:, samples]), torch.from_numpy(corpus.field(LABEL, samples))
        (reference, baseline), is_desirable = moved(known, log_probabilities.device)
        gains = log_probabilities - reference
        margins = self._beta * torch.where(is_desirable, gains - baseline, baseline - gains)
        losses = torch.sigmoid(-margins)
        return {
            "loss": torch.where(is_desirable, self._desirable_weight * losses, self._undesirable_weight * losses),
            "kl_baseline": baseline,
            "reward_accuracy": (margins > self._beta * _ROUNDING).double(),
            "reward_desirable": self._beta * gains * is_desirable,
            "reward_undesirable": self._beta * gains * ~is_desirable,
        }

    def record_results(self, corpus: Corpus, results: SampleResults) -> dict[str, NDArray[Any]]:
        samples = np.arange(len(corpus))
        terms = self._terms(torch.from_numpy(-results.losses), corpus, samples)
        return {
            "loss": terms["loss"].numpy(),
            "loss_weight": record_weights(corpus, samples),
            "reward_accuracy": terms["reward_accuracy"].numpy(),
            "reward": (terms["reward_desirable"] + terms["reward_undesirable"]).numpy(),
            "label": np.where(corpus.field(LABEL, samples), "desirable", "undesirable"),
        }


def _samples(step: Step) -> list[Sample]:
    return list(map(step.corpus.sample, step.samples))


def _joined(prompted: Sample, answered: Sample, max_length: int) -> Sample:
    """Return one sample's prompt with another's answer, which is cut where the two are too long for the model."""
    prompt_end, answer_start = (int(sample.supervised.argmax()) for sample in (prompted, answered))
    # An image in a tool's result belongs to its own record, so the answer is also cut there.
    ends = [image.start for image in answered.images if image.start > answer_start]
    answer = slice(answer_start, min([answer_start + max_length - prompt_end, *ends]))
    return Sample(
        np.concatenate([prompted.input_ids[:prompt_end], answered.input_ids[answer]]),
        np.concatenate([prompted.supervised[:prompt_end], answered.supervised[answer]]),
        images=tuple(image for image in prompted.images if image.end <= prompt_end),
    )
