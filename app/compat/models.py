"""What building, reading and writing a model needs of transformers' private names."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin, PreTrainedModel
from transformers.utils import cached_file


def decoder_layer_classes(model: PreTrainedModel) -> Collection[str]:
    return model._no_split_modules or ()


def attention_implementation(model: PreTrainedModel) -> str:
    return model.config._attn_implementation


def can_replace_attention(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def cache_argument(cache: Cache) -> dict[str, Cache]:
    """For `generate`. Newer versions of transformers have renamed it, and warn of the old name."""
    is_renamed = "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    return {"cache" if is_renamed else "past_key_values": cache}


def find_file(model: str, name: str, revision: str | None, required: bool) -> str | None:
    """A file of a model's folder or repository, downloaded if need be."""
    return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=required)


def load_stored(model: PreTrainedModel, stored: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Load some of a checkpoint's tensors into a meta model, renamed and fused as `from_pretrained` would."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    settings = LoadStateDictConfig(dtype=dtype, weight_mapping=get_model_conversion_mapping(model))
    model._load_pretrained_model(model, stored, None, settings)


def as_stored(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The inverse: under the names and shapes that the model's own files have."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


class StoredName(NamedTuple):
    """What becomes of one of a checkpoint's tensors as it is loaded."""

    target: str
    """The model's tensor that it goes into, or the first of several."""
    pattern: str | None
    """Of the conversion, such as fusing experts. None if it is only renamed."""
    number: int
    """Among the tensors with the same target and pattern."""


def stored_names(model: PreTrainedModel, names: Iterable[str]) -> dict[str, StoredName]:
    """Of those that the model loads."""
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
    """What peft makes of the name of one of an adapter's tensors."""
    from transformers.core_model_loading import rename_source_key

    return rename_source_key(name, _renamings(model), [])[0]


def _renamings(model: PreTrainedModel) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    return [step for step in get_model_conversion_mapping(model, add_legacy=False) if type(step) is WeightRenaming]


def surviving_names(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str]:
    """For each of an adapter's tensors, the name to save it under. One that has none is left out.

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
