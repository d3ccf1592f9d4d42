"""`objective=sft`: cross-entropy, averaged over the supervised tokens of a step."""

from collections.abc import Mapping

from torch import Tensor

from app.batching.sampler import Step
from app.objectives.base import Objective
from app.objectives.forward_pass import ForwardPass


class CrossEntropy(Objective):
    def counts(self, step: Step) -> Mapping[str, int]:
        return {"loss": step.corpus.count_supervised(step.samples)}

    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        return {"loss": forward.cross_entropy()}
