"""`objective=distill` trains the model towards a frozen teacher's distribution at each supervised token."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from app.batching.sampler import Step
from app.config import ModelConfig, Quantize
from app.data.corpus import Corpus
from app.messages import UserError
from app.objectives.base import Objective, SampleResults, record_sums, require_positive, require_setting
from app.objectives.forward_pass import ForwardPass, TargetRows


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return torch.linalg.vecdot(log_p.exp(), log_p - log_q)


def _jsd(teacher: Tensor, student: Tensor, beta: float) -> Tensor:
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


# Each divergence takes the teacher's and the student's log-probabilities, and JSD's beta. Beside it is the number of
# copies of the logits that it holds at once.
_DIVERGENCES: dict[str, tuple[Callable[[Tensor, Tensor, float], Tensor], int]] = {
    "forward": (lambda teacher, student, _: _kl(teacher, student), 5),
    "reverse": (lambda teacher, student, _: _kl(student, teacher), 6),
    "jsd": (_jsd, 11),
}


class Distill(Objective):
    uses_weights = True

    def __init__(
        self,
        teacher: str | None = None,
        divergence: str = "forward",
        temperature: float = 1.0,
        sft_weight: float = 0.0,
        beta: float | None = None,
        teacher_quantize: str | None = None,
        teacher_revision: str | None = None,
    ) -> None:
        if not isinstance(teacher, str) or not teacher:
            raise UserError("objective=distill needs a teacher. Add objective.teacher=HUB_ID_OR_FOLDER.")
        if not isinstance(divergence, str) or divergence not in _DIVERGENCES:
            raise UserError(f"objective.divergence is {divergence!r}. It must be one of: {', '.join(_DIVERGENCES)}.")
        if teacher_quantize not in (None, *Quantize):
            raise UserError(f"objective.teacher_quantize is {teacher_quantize!r}. Set it to nf4 or null.")
        if beta is not None and divergence != "jsd":
            raise UserError("objective.beta is the teacher's share in JSD. Add objective.divergence=jsd, or remove it.")
        self._beta = 0.5 if beta is None else beta
        require_setting("beta", self._beta, lambda value: 0 < value < 1, "between 0 and 1")
        require_positive(temperature=temperature)
        require_setting("sft_weight", sft_weight, lambda value: 0 <= value < math.inf, "to 0 or more")

        quantize = None if teacher_quantize is None else Quantize(teacher_quantize)
        revision = None if teacher_revision is None else str(teacher_revision)
        self.frozen_models = {"teacher": ModelConfig(teacher, revision=revision, quantize=quantize)}
        self._divergence, copies = _DIVERGENCES[divergence]
        self.logit_copies = copies + 2 * bool(sft_weight)
        self._temperature = temperature
        self._sft_weight = sft_weight
        parts = ["distill_loss", "sft_loss"] if sft_weight else []
        self.weights = {"loss": 1.0} | dict.fromkeys([*parts, "teacher_agreement"], 0.0)

    def counts(self, step: Step) -> Mapping[str, float]:
        return dict.fromkeys(self.weights, step.corpus.total_weight(step.samples))

    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        return dict(zip(self.weights, forward.summed_from_logits(self._terms), strict=True))

    def _terms(self, logits: Tensor, targets: TargetRows) -> Tensor:
        teacher = targets.frozen_logits["teacher"]
        # A model may pad its vocabulary to a round size. The rows that only one of the two has stand for no token.
        shared = min(logits.shape[1], teacher.shape[1])
        teacher, student = teacher[:, :shared], logits[:, :shared]
        agrees = teacher.max(dim=1).indices == student.detach().max(dim=1).indices
        divergence = self._divergence(self._softened(teacher), self._softened(student), self._beta)
        terms = [divergence * self._temperature**2]
        if self._sft_weight:
            cross_entropy = F.cross_entropy(logits, targets.tokens, reduction="none")
            terms = [terms[0] + self._sft_weight * cross_entropy, terms[0], cross_entropy]
        return torch.stack([*terms, agrees.float()], dim=1) * targets.weights[:, None]

    def _softened(self, logits: Tensor) -> Tensor:
        return (logits if self._temperature == 1 else logits / self._temperature).log_softmax(dim=1)

    def record_results(self, corpus: Corpus, results: SampleResults) -> dict[str, NDArray[Any]]:
        weights = record_sums(corpus, corpus.total_weights)
        means = record_sums(corpus, results.head).T / weights
        return dict(zip(self.weights, means, strict=True)) | {"loss_weight": weights}
