"""This module checks that an objective's frozen models, such as a teacher, can read the run's own micro-batches."""

from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from app.config.adapters import ADAPTER_CONFIG
from app.data.dataset import Data
from app.data.images.processor import ImageProcessor
from app.launch.data import image_processor
from app.messages import UserError
from app.model.description import ModelDescription
from app.model.support import about_frozen, require_embeddings, require_language_model
from app.model.weights.loading import load_tokenizer
from app.training.job import Setup


def require_loadable(setup: Setup) -> None:
    """Make the checks that need no data."""
    for name, frozen in setup.frozen_models.items():
        with about_frozen(name):
            if (Path(frozen.given.name_or_path).expanduser() / ADAPTER_CONFIG).exists():
                raise UserError(f"{frozen.given.name_or_path} has an adapter. Name a folder with the merged model.")
            require_language_model(frozen.config, frozen.given)


def with_frozen_models(setup: Setup, tokenizer: PreTrainedTokenizerBase, data: Data) -> Setup:
    """Check each frozen model against the run's tokens and images, and give it its vision tower if it needs that."""
    models = dict(setup.frozen_models)
    for name, frozen in models.items():
        with about_frozen(name):
            _require_same_tokens(frozen, tokenizer)
            require_embeddings(frozen.config, max(part.store.largest_id for part in data.inspected_parts))
            if data.processor is not None:
                models[name] = frozen.with_vision()
                _require_same_images(models[name], setup.model, data.processor)
    return replace(setup, frozen_models=models)


def _require_same_tokens(frozen: ModelDescription, tokenizer: PreTrainedTokenizerBase) -> None:
    ours, theirs = tokenizer.get_vocab(), load_tokenizer(frozen.source).get_vocab()
    if different := {token for token, _ in ours.items() ^ theirs.items()}:
        example = min(different, key=lambda token: ours.get(token, theirs.get(token)))
        raise UserError(
            f"{frozen.given.name_or_path} has another vocabulary than the run: its tokenizer differs in "
            f"{len(different):,} token(s), such as {example!r}. Choose two models with the same tokenizer, and add no "
            "tokens."
        )


def _require_same_images(frozen: ModelDescription, trained: ModelDescription, processor: ImageProcessor) -> None:
    def positions_and_mask(model: ModelDescription) -> tuple[object, ...]:
        return hasattr(model.model.base_model, "get_rope_index"), model.architecture.image_attention

    own = image_processor(frozen.source, processor.options)
    if own is None or own.settings != processor.settings or positions_and_mask(frozen) != positions_and_mask(trained):
        raise UserError(
            f"The records have images, and {frozen.given.name_or_path} does not read them as the trained model does. "
            "Choose one of the same family, with the same image processor."
        )
