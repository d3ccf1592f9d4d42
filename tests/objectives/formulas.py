"""Each objective's published formula on the stock model, one sample at a time. No code is shared with the product.

A formula returns each record's loss, and that record's weight in the mean.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F


@dataclass
class Given:
    model: Any
    original: Any
    teacher: Any
    records: list[dict]
    example: Any
    """This takes a record and an answer, and returns the stock inputs with unshifted `labels`."""

    @property
    def weights(self):
        return torch.tensor([record["sample_weight"] for record in self.records], dtype=torch.float64)

    def logits(self, model, record, answer):
        """Return the logits that predict the answer's tokens, and those tokens."""
        inputs = dict(self.example(record, answer))
        labels = inputs.pop("labels")[0, 1:]
        return model(**inputs, use_cache=False).logits[0, :-1][labels != -100].double(), labels[labels != -100]

    def logps(self, model, side, reduction="sum", answers=None):
        answers = answers or [record[side] for record in self.records]
        found = (self.logits(model, *own) for own in zip(self.records, answers, strict=True))
        return -torch.stack([F.cross_entropy(*own, reduction=reduction) for own in found])

    def scores(self, side):
        examples = (self.example(record, record[side]) for record in self.records)
        inputs = ({key: value for key, value in own.items() if key != "labels"} for own in examples)
        return torch.cat([self.model(**own, use_cache=False).logits for own in inputs]).double()


def distill(given, divergence="forward", temperature=1, sft_weight=0, beta=0.5):
    losses, tokens = [], []
    for record in given.records:
        (ours, labels), (theirs, _) = (given.logits(m, record, record["good"]) for m in (given.model, given.teacher))
        size = min(ours.shape[1], theirs.shape[1])
        q, p = (F.softmax(own[:, :size] / temperature, dim=1) for own in (ours, theirs))
        m = beta * p + (1 - beta) * q
        terms = {
            "forward": p * (p / q).log(),
            "reverse": q * (q / p).log(),
            "jsd": beta * p * (p / m).log() + (1 - beta) * q * (q / m).log(),
        }
        losses.append(temperature**2 * terms[divergence].sum(1).mean() + sft_weight * F.cross_entropy(ours, labels))
        tokens.append(len(labels))
    return torch.stack(losses), given.weights * torch.tensor(tokens)


def kto(given, beta=0.1, desirable_weight=1, undesirable_weight=1):
    others = [given.records[at - 1]["good"] for at in range(len(given.records))]
    with torch.no_grad():
        z = (given.logps(given.model, "", answers=others) - given.logps(given.original, "", answers=others)).mean()
    assert z > 0.1, "the baseline would be clamped, and so not tested"
    r = given.logps(given.model, "good") - given.logps(given.original, "good")
    good = desirable_weight * (1 - torch.sigmoid(beta * (r - z)))
    bad = undesirable_weight * (1 - torch.sigmoid(beta * (z - r)))
    return torch.where(torch.tensor([record["desirable"] for record in given.records]), good, bad), given.weights


def _means(given, model):
    return (given.logps(model, side, "mean") for side in ("good", "bad"))


def simpo(given, beta=2, gamma=1):
    w, l = _means(given, given.model)  # noqa: E741
    return -torch.sigmoid(beta * (w - l) - gamma).log(), given.weights


def orpo(given, beta=0.1):
    w, l = (own.exp() for own in _means(given, given.model))  # noqa: E741
    return -w.log() - beta * torch.sigmoid(((w / (1 - w)) / (l / (1 - l))).log()).log(), given.weights


def ipo(given, beta=0.1):
    (w, l), (w0, l0) = _means(given, given.model), _means(given, given.original)  # noqa: E741
    return ((w - w0) - (l - l0) - 1 / (2 * beta)) ** 2, given.weights


def reward(given, center_weight=0, margin="margin"):
    w, l = (given.scores(side)[:, 0] for side in ("good", "bad"))  # noqa: E741
    margins = torch.tensor([record.get(margin, 0.0) for record in given.records])
    return -torch.sigmoid(w - l - margins).log() + center_weight * (w + l) ** 2, given.weights


def classify(given):
    classes = torch.tensor([["cafe", "shop", "zoo"].index(record["class"]) for record in given.records])
    return F.cross_entropy(given.scores("good"), classes, reduction="none"), given.weights
