"""`objective=sft` minimises the weighted mean of the cross-entropy over all supervised tokens of a step."""

from collections.abc import Mapping

from torch import Tensor

from app.batching.sampler import Step
from app.objectives.base import Objective
from app.objectives.forward_pass import ForwardPass


class CrossEntropy(Objective):
    uses_weights = True

    def counts(self, step: Step) -> Mapping[str, float]:
        return {"loss": step.corpus.total_weight(step.samples)}

    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        return {"loss": forward.cross_entropy("weighted_sum")}
