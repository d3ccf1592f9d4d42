"""This module settles the head of a reward model or a classifier, from the objective, the base and the data."""

from dataclasses import replace

from app.config import Config
from app.data.dataset import Data
from app.messages import UserError, say
from app.model.adapters.saved import PREFIX, stored_tensors
from app.model.description import ModelDescription
from app.model.score_head import (
    SCORE_WEIGHT,
    ScoreHead,
    adapter_labels,
    is_scoring_adapter,
    require_linear_head,
    require_scorer_class,
    stored_labels,
)
from app.objectives import Objective, build_objective


def with_score_head(
    model: ModelDescription, objective: Objective, data: Data, config: Config, trains: bool
) -> tuple[ModelDescription, Objective]:
    """Return the model with its head, and the objective with its labels."""
    name, adapter = model.given.name_or_path, config.lora.start_from
    require_scorer_class(model.config, name)
    in_base, in_adapter = stored_labels(model.config), _labels_in_adapter(adapter)
    trained = in_adapter or in_base
    if settings := objective.settled(data, trained):
        given = objective.built_from
        objective = build_objective(replace(given, options={**given.options, **settings}))
    labels = tuple(objective.score_labels)
    if trained is None or not _serves(trained, labels):
        owner = f"The adapter in {adapter}" if in_adapter else name
        has = "has no score head" if trained is None else f"has a head for {', '.join(trained):.200}"
        problem = f"{owner} {has}, and this run needs one for {', '.join(labels):.200}."
        if not trains and config.export.run is None:
            raise UserError(f"{problem} Name a model that was trained for that, or a run with export.run.")
        if in_adapter:
            raise UserError(f"{problem} To train a new head, start from the merged model.")
        if trains:
            say(f"{problem} It gets a new head.")
    elif len(labels) == 1:
        labels = trained
    is_new = in_base is None or not _serves(in_base, labels)
    model = model.with_score_head(ScoreHead(labels, data.inspected.spec.pad_id, is_new))
    require_linear_head(model.with_towers(), name)
    return model, objective


def _labels_in_adapter(folder: str | None) -> tuple[str, ...] | None:
    head = stored_tensors(folder).get(PREFIX + SCORE_WEIGHT) if folder and is_scoring_adapter(folder) else None
    return None if folder is None or head is None else adapter_labels(folder, len(head))


def _serves(trained: tuple[str, ...], labels: tuple[str, ...]) -> bool:
    """Tell whether a head's rows can stand for these labels: they have the same names, or only numbers for names."""
    is_unnamed = len(trained) == 1 or trained == tuple(map(str, range(len(trained))))
    return trained == labels or (is_unnamed and len(trained) == len(labels))
