"""`lora.start_from`: an adapter in peft's format, read for the model that goes on training it."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from app.compat.models import renamed_on_loading
from app.config.adapters import MERGE_FIRST, adapter_settings
from app.messages import UserError, first_line
from app.model.experts.adapter import adapted_projections, from_peft
from app.model.traits import ModelTraits

_FACTOR = re.compile(r"(.*)\.lora_[AB]\.weight")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


def adapter_file(folder: str) -> Path:
    files = (Path(folder).expanduser() / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
    if (found := next(filter(Path.is_file, files), None)) is None:
        raise UserError(f"{folder} has no adapter_model.safetensors.")
    return found


def trained_tokens(folder: str) -> set[int]:
    listed = adapter_settings(folder).get("trainable_token_indices") or []
    return {token for own in (listed.values() if isinstance(listed, dict) else [listed]) for token in own}


class SavedAdapter:
    """Made before the model has its adapter."""

    def __init__(self, folder: str, model: PreTrainedModel) -> None:
        self._folder, self.settings, path = folder, adapter_settings(folder), adapter_file(folder)
        try:
            stored = torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise UserError(f"Could not read {path}: {first_line(error)}") from None
        # An adapter for a wrapper may have been trained on its text model alone.
        modules = {name.replace("language_model.", "", 1): name for name, _ in model.named_modules()}
        self._tensors = {}
        for name, tensor in stored.items():
            name = name.removeprefix("base_model.model.")
            choices = (_in_model(choice, modules) for choice in _spellings(model, name))
            self._tensors[next(filter(None, choices), name)] = tensor
        adapted = {match[1] for match in map(_FACTOR.fullmatch, self._tensors) if match}
        self.layers = [name for name in ModelTraits(model).linear_layers if name in adapted]

    def weights(self, model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
        """Its factors, for the model with its adapter. Raises at once if anything in the file has no place there."""
        left, parameters = dict(self._tensors), dict(model.named_parameters())
        names = {f"{layer}.lora_{f}.default.weight": f"{layer}.lora_{f}.weight" for layer in self.layers for f in "AB"}
        names |= {
            ours: theirs for projection in adapted_projections(model) for ours, theirs in projection.names.items()
        }
        found = {}
        for ours, theirs in names.items():
            shape, tensor = parameters[ours].shape, left.pop(theirs, None)
            if tensor is not None and len(shape) == 3 and tensor.numel() == shape.numel():
                tensor = from_peft(ours, tensor, shape[0])
            if tensor is None or tensor.shape != shape:
                raise UserError(f"The adapter in {self._folder} has no {theirs} of the shape that its base needs.")
            found[ours] = tensor
        if extra := min((name for name in left if _TOKEN_ROWS not in name), default=None):
            raise UserError(f"The adapter in {self._folder} has {extra}, which Spanloom cannot train. {MERGE_FIRST}")
        return iter(found.items())

    def with_trained_rows(self, name: str, table: Tensor) -> Tensor:
        """One of the base's tables, with any rows that the adapter has for it."""
        module, listed = name.removesuffix(".weight"), self.settings.get("trainable_token_indices")
        if (rows := self._tensors.get(module + _TOKEN_ROWS)) is None:
            return table
        if isinstance(listed, dict):  # a tied head is not listed, and has the embeddings' tokens
            named = (tokens for key, tokens in listed.items() if key.rpartition(".")[2] == module.rpartition(".")[2])
            listed = next(named, next(iter(listed.values())))
        return table.float().index_copy(0, torch.tensor(listed), rows.float())


def _spellings(model: PreTrainedModel, name: str) -> Iterator[str]:
    yield name
    yield renamed_on_loading(model, name)


def _in_model(name: str, modules: dict[str, str]) -> str | None:
    module = re.split(r"\.(?:base_layer|lora_|token_adapter)", name)[0]
    found = modules.get(module.replace("language_model.", "", 1))
    return found and found + name.removeprefix(module)
