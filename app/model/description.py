"""A `ModelDescription` holds all that is known of a base model before its weights are read."""

import copy
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from app.compat.models import find_file
from app.config import ModelConfig
from app.model.score_head import SCORE_WEIGHT, ScoreHead
from app.model.traits import Architecture, ModelTraits
from app.model.vision.towers import without_towers
from app.model.weights.loading import empty_model, fetching, load_config, load_model, tokenizer_folder, tokenizer_source


class ModelDescription:
    """A process has one for each base model. Each part is loaded when it is first asked for, and then kept."""

    def __init__(self, given: ModelConfig) -> None:
        self.given = given
        self.reads_images = False
        """The model is built with its vision tower only if this is true."""
        self.score_head: ScoreHead | None = None
        """If this is set, the model is built as a `...ForSequenceClassification` with this head."""
        self.shapes: dict[str, PreTrainedModel] = {}
        """`model_shape` caches its results here."""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the settings and the launcher's commits. A rank builds the rest itself."""
        kept = ("given", "reads_images", "score_head", "commit", "_tokenizer")
        return {name: value for name, value in vars(self).items() if name in kept} | {"shapes": {}}

    @functools.cached_property
    def commit(self) -> str | None:
        """Return the hub commit that the name and the revision stood for when first asked, or None for a folder."""
        with fetching(self.given.name_or_path, "config", "model.name_or_path") as location:
            found = None if Path(location).exists() else find_file(location, "config.json", self.given.revision, True)
        return found and Path(found).parent.name

    @functools.cached_property
    def _tokenizer(self) -> str | None:
        """Return `model.tokenizer`, which for a hub id names the commit that it stood for when first asked."""
        if self.given.tokenizer is None:
            return None
        name, revision = tokenizer_source(self.given)
        with fetching(name, "tokenizer", "model.tokenizer") as location:
            return name if Path(location).exists() else f"{name}@{tokenizer_folder(name, revision).name}"

    @property
    def source(self) -> ModelConfig:
        """Every file is read with these settings, so that a new commit cannot change the model in a run's course."""
        return replace(self.given, revision=self.commit or self.given.revision, tokenizer=self._tokenizer)

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        config = load_config(self.source)
        return config if self.score_head is None else self.score_head.applied_to(config)

    @functools.cached_property
    def model(self) -> PreTrainedModel:
        """Return the language model on the meta device. It is shared, so nothing may change it."""
        return self.new_model()

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.config)

    @property
    def traits(self) -> ModelTraits:
        return ModelTraits(self.model)

    def with_vision(self) -> "ModelDescription":
        """Return the description of the same base, at the same commit, for a run that reads images."""
        description = ModelDescription(self.given)
        vars(description).update(self.__getstate__(), reads_images=True, config=self.config)
        return description

    def with_score_head(self, head: ScoreHead) -> "ModelDescription":
        """Return the description of the same base, at the same commit, as a reward model or a classifier."""
        description = ModelDescription(self.given)
        vars(description).update(self.__getstate__(), score_head=head)
        return description

    @property
    def new_tensors(self) -> tuple[str, ...]:
        """Return the names of the tensors that the run makes, and does not take from the base's files."""
        return (SCORE_WEIGHT,) if self.score_head is not None and self.score_head.is_new else ()

    def new_model(self) -> PreTrainedModel:
        """Build a meta model that the caller may change or fill."""
        return without_towers(empty_model(self.source, self.config), self.reads_images)

    def loaded_model(self) -> PreTrainedModel:
        """Load the model in fp32 on the host."""
        return load_model(self.source, copy.deepcopy(self.config), self.reads_images, self.new_tensors)

    def with_towers(self) -> PreTrainedModel:
        """Return the whole model on the meta device. Nothing may change it."""
        return empty_model(self.source, self.config) if self.architecture.is_wrapper else self.model
