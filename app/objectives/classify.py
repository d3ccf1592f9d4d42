"""`objective=classify` trains a classifier with cross-entropy, on texts or conversations that each have one class."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from app.batching.microbatch import moved
from app.batching.sampler import Step
from app.config import DatasetKind
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.fields import LABEL, class_name
from app.data.record import BadRecord
from app.data.stream import Stream
from app.messages import UserError, warn
from app.objectives.base import Objective, SampleResults, record_weights
from app.objectives.forward_pass import ForwardPass

_MOST_CLASSES = 10_000
_CLASSES_SHOWN = 12


class Classify(Objective):
    dataset_kind = DatasetKind.labelled
    scores_samples = True
    predicts_classes = True
    uses_weights = True

    def __init__(self, labels: list[Any] | None = None) -> None:
        """`labels` are the classes, in the order of their ids. With None, they follow from the base and the data."""
        self.score_labels = () if labels is None else _checked(labels)
        self._ids = _ids(self.score_labels)
        self.fields = {LABEL: str}
        self.weights = {"loss": 1.0, "accuracy": 0.0}

    def settled(self, data: Data, base_labels: Sequence[str] | None) -> Mapping[str, Any]:
        found = {label for corpus in (data.inspected, *data.held_out.values()) for label in _counts(corpus)}
        if self.score_labels:
            self._class_ids(sorted(found))
            return {"labels": list(self.score_labels)}
        if base_labels is not None and len(base_labels) > 1 and found <= _ids(base_labels).keys():
            return {"labels": list(base_labels)}
        if isinstance(data.train, Stream):
            raise UserError("A stream's classes are not known ahead. List them, as in 'objective.labels=[ham,spam]'.")
        if not 1 < len(found) <= _MOST_CLASSES:
            raise UserError(
                f"The data has {len(found):,} class(es), and a classifier takes 2 to {_MOST_CLASSES:,}. Check "
                "dataset.columns.label, or list the classes in objective.labels."
            )
        is_numbered = all(label.removeprefix("-").isdecimal() for label in found)
        return {"labels": sorted(found, key=int) if is_numbered else sorted(found)}

    def describe(self, corpus: Corpus) -> str:
        counts = Counter[str](dict.fromkeys(self.score_labels, 0))
        for label, count in _counts(corpus).items():
            counts[self.score_labels[self._ids[label]]] += count
        spellings = Counter(map(_folded, counts))
        if alike := [label for label in counts if spellings[_folded(label)] > 1]:
            warn(
                f"These classes may be one, spelt in several ways: {_listed(alike)}. A dataset.transform can join them."
            )
        if absent := [label for label, count in counts.items() if not count]:
            warn(f"No training record has the class {_listed(absent)}, so the model will not learn to predict it.")
        return f"There are {len(counts):,} classes: {_listed(f'{label} ({n:,})' for label, n in counts.most_common())}."

    def counts(self, step: Step) -> Mapping[str, float]:
        return dict.fromkeys(self.weights, float(record_weights(step.corpus, step.samples).sum()))

    def sums(self, forward: ForwardPass) -> Mapping[str, Tensor]:
        corpus, scores = forward.step.corpus, forward.scores()
        classes = moved(self._classes(corpus, forward.sample_ids), scores.device)
        weights = moved(torch.from_numpy(record_weights(corpus, forward.sample_ids)), scores.device)
        terms = _terms(scores, classes)
        return {name: forward.once_per_cp_group(values @ weights) for name, values in terms.items()}

    def record_results(self, corpus: Corpus, results: SampleResults) -> dict[str, NDArray[Any]]:
        samples, names = range(len(corpus)), np.array(self.score_labels)
        classes = self._classes(corpus, samples)
        terms = {name: values.numpy() for name, values in _terms(torch.from_numpy(results.head), classes).items()}
        predictions = {"label": names[classes.numpy()], "predicted": names[results.head.argmax(axis=1)]}
        return terms | predictions | {"scores": results.head, "loss_weight": record_weights(corpus, samples)}

    def _classes(self, corpus: Corpus, samples: Iterable[int]) -> Tensor:
        return torch.tensor(self._class_ids(corpus.field(LABEL, samples).tolist()), dtype=torch.int64)

    def _class_ids(self, labels: Sequence[str]) -> list[int]:
        if unknown := [label for label in dict.fromkeys(labels) if label not in self._ids]:
            raise UserError(
                f"The data has the label {_listed(unknown)}, and the classes are {_listed(self.score_labels)}. Leave "
                "those records out with dataset.filter, or train a model that has them in objective.labels."
            )
        return [self._ids[label] for label in labels]


def _terms(scores: Tensor, classes: Tensor) -> dict[str, Tensor]:
    is_right = scores.argmax(dim=1) == classes
    return {"loss": F.cross_entropy(scores, classes, reduction="none"), "accuracy": is_right.double()}


def _checked(labels: Any) -> tuple[str, ...]:
    try:
        names = tuple(class_name(label, "objective.labels") for label in labels) if isinstance(labels, list) else ()
    except BadRecord as error:
        raise UserError(f"Each of {error}.") from None
    if len(names) < 2 or len(set(names)) < len(names):
        raise UserError("objective.labels takes two or more different classes, as in 'objective.labels=[ham,spam]'.")
    return names


def _ids(labels: Sequence[str]) -> dict[str, int]:
    """Map each way in which a record may give its class to the class's id: by name or, if no name is one, by number."""
    by_name = {label: at for at, label in enumerate(labels)}
    return by_name if any(map(str.isdecimal, labels)) else by_name | {str(at): at for at in range(len(labels))}


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _counts(corpus: Corpus) -> Counter[str]:
    return Counter(corpus.field(LABEL, range(len(corpus))).tolist())


def _listed(items: Iterable[str]) -> str:
    listed = [f"{item:.60}" for item in items]
    more = f" and {len(listed) - _CLASSES_SHOWN:,} more" if len(listed) > _CLASSES_SHOWN else ""
    return ", ".join(listed[:_CLASSES_SHOWN]) + more
