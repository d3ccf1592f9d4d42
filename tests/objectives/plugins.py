"""Objectives that use the parts of the interface which no built-in one does yet."""

from dataclasses import replace

import numpy as np
import torch.nn.functional as F

from app.data.record import Completion, Group
from app.objectives import Objective
from app.objectives.pairwise import PairwiseObjective


class PerToken(Objective):
    def counts(self, step):
        return {"loss": step.corpus.count_supervised(step.samples)}


class Distilled(PerToken):
    """This is the forward KL from a frozen teacher, with each token weighted by its record's reward."""

    def __init__(self, teacher):
        self.frozen_models, self.fields = {"teacher": teacher}, {"reward": float}

    def sums(self, forward):
        def divergence(logits, targets):
            theirs = targets.frozen_logits["teacher"].log_softmax(-1)
            return targets.fields["reward"] * (theirs.exp() * (theirs - logits.log_softmax(-1))).sum(-1)

        return {"loss": forward.from_logits(divergence).sum()}


class Regressed(Objective):
    """The sum of the first hidden unit over a sample's targets should be its reward."""

    def __init__(self):
        self.fields = {"reward": float}

    def counts(self, step):
        return {"loss": len(step.samples)}

    def sums(self, forward):
        scores = forward.over_cp_group(forward.by_sample(forward.from_hidden(lambda hidden, _: hidden[:, 0])))
        return {"loss": forward.once_per_cp_group((scores - forward.field("reward")).square().sum())}


class Baselined(PerToken):
    """The loss is scaled by how much more likely the teacher finds the step's samples backwards than the model does."""

    def __init__(self, teacher):
        self.frozen_models = {"teacher": teacher}

    def before_passes(self, step, score):
        samples = [replace(own, input_ids=own.input_ids[::-1]) for own in map(step.corpus.sample, step.samples)]
        self.scale = float(np.mean(score(samples, frozen="teacher") / score(samples)))

    def sums(self, forward):
        return {"loss": self.scale * forward.cross_entropy()}


class BestOfThree(PairwiseObjective):
    group_size = 3

    def __init__(self):
        self.fields = {"reward": float}

    def terms(self, pairs):
        return {"loss": -pairs.field("reward") * F.log_softmax(pairs.log_probabilities / pairs.lengths, dim=0)[0]}


def read_answers(fields, config):
    return Group(tuple(Completion(fields["prompt"], answer) for answer in fields["answers"]))
