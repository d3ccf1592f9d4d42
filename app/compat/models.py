"""This module wraps the private names of transformers that are needed to build, load and save a model."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file


def decoder_layer_classes(model: PreTrainedModel) -> Collection[str]:
    return model._no_split_modules or ()


def attention_implementation(model: PreTrainedModel) -> str:
    return model.config._attn_implementation


def can_replace_attention(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def cache_argument(cache: Cache) -> dict[str, Cache]:
    """Return the keyword argument that gives `generate` a cache. Newer transformers rename it, and warn of the old."""
    is_renamed = "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    return {"cache" if is_renamed else "past_key_values": cache}


def find_file(model: str, name: str, revision: str | None, required: bool) -> str | None:
    """Return the path of a file in a model's folder or Hub repository, and download the file if need be."""
    return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=required)


def fetches_own_code(auto: Any, config: PreTrainedConfig) -> bool:
    """Return whether `auto.from_config` would fetch the model's code from the model's own repository.

    Only then does it take a `code_revision`. Once it has fetched a class, it keeps that for the config's type.
    """
    reference = (getattr(config, "auto_map", None) or {}).get(auto.__name__)
    known = auto._model_mapping.get(type(config), None)
    is_fetched = known is not None and not known.__module__.startswith("transformers.")
    return reference is not None and "--" not in reference and not is_fetched


def load_stored(model: PreTrainedModel, stored: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Load some of a checkpoint's tensors into a meta model, renamed and fused as `from_pretrained` would."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    settings = LoadStateDictConfig(dtype=dtype, weight_mapping=get_model_conversion_mapping(model))
    model._load_pretrained_model(model, stored, None, settings)


def as_stored(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors under the names and shapes of the model's checkpoint files, which undoes `load_stored`."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


class StoredName(NamedTuple):
    """A stored name says where one of a checkpoint's tensors goes as it is loaded."""

    target: str
    """The stored tensor goes into this tensor of the model. If it goes into several, this is the first."""
    pattern: str | None
    """The pattern identifies the conversion, such as fusing experts. It is None if the tensor is only renamed."""
    number: int
    """Tensors with the same target and pattern are numbered from 0, in the natural order of their names."""


def stored_names(model: PreTrainedModel, names: Iterable[str]) -> dict[str, StoredName]:
    """Map each of a checkpoint's tensor names to its place in the model. Names that do not load are left out."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    mapping, state = get_model_conversion_mapping(model), model.state_dict()
    steps = [[step for step in mapping if isinstance(step, kind)] for kind in (WeightRenaming, WeightConverter)]
    found, counts = {}, Counter[tuple[str, str | None]]()
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, *steps, model.base_model_prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target in state:
            found[name] = StoredName(target, pattern, counts[target, pattern])
            counts[target, pattern] += 1
    return found


def renamed_on_loading(model: PreTrainedModel, name: str) -> str:
    """Return the name that peft gives an adapter's tensor as it loads the adapter."""
    from transformers.core_model_loading import rename_source_key

    return rename_source_key(name, _renamings(model), [])[0]


def _renamings(model: PreTrainedModel) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    return [step for step in get_model_conversion_mapping(model, add_legacy=False) if type(step) is WeightRenaming]


def surviving_names(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str]:
    """Map each of an adapter's tensors to a saved name that peft loads correctly. A tensor with none is left out.

    peft applies the renamings that are meant for a checkpoint's tensors to an adapter's too, which spoils some.
    """
    from transformers.core_model_loading import rename_source_key

    forward = _renamings(model)
    backward = [step.reverse_transform() for step in reversed(forward)]

    def choices(name: str) -> Iterator[str]:
        yield name
        yield rename_source_key(name, backward, [])[0]
        parts = name.split(".")
        yield from (".".join(parts[:at] + parts[at + 1 :]) for at in range(len(parts)))

    def loads_as(choice: str, name: str) -> bool:
        renamed = rename_source_key(choice, forward, [])[0]
        return renamed == name or (choice == name and name.endswith(renamed))  # peft never takes a prefix away

    found = {name: next((choice for choice in choices(name) if loads_as(choice, name)), None) for name in names}
    return {name: choice for name, choice in found.items() if choice is not None}
