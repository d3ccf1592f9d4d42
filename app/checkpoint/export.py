"""This module writes the trained model, a layer at a time, as a folder that can replace its base.

The base's files say which tensors there are, and under which names. Each that the model loaded gets its new values,
and any other, such as a vision tower's or an MTP head's, is carried over as it is.
"""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from app.checkpoint import side_files
from app.checkpoint.rounding import rounded
from app.checkpoint.values import ModelValues
from app.compat.models import StoredName, as_stored, stored_names
from app.config import ExportType
from app.messages import UserError, warn
from app.model.adapters.lora import adapter_tensors, merged, save_adapter, tower_merger
from app.model.build import merged_shape
from app.model.description import ModelDescription
from app.model.traits import Architecture, ModelTraits, by_layer
from app.model.vocabulary import NewTokens
from app.model.weights.loading import random_model
from app.model.weights.reading import as_loaded
from app.model.weights.stored import StoredTensors, save_tensors, weight_files

# The bytes after which a file is closed. A file's tensors are all in host memory at once.
_FILE_BYTES, _LEAN_FILE_BYTES = 2**33, 2**28
_TYPES = {ExportType.fp32: torch.float32, ExportType.bf16: torch.bfloat16, ExportType.fp16: torch.float16}

Tensors = dict[str, Tensor]


class Exporter:
    """Every rank makes the same calls. Only the main rank gives a folder."""

    def __init__(
        self,
        values: ModelValues,
        description: ModelDescription,
        seed: int,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Sequence[int],
        tokens: NewTokens,
        export_type: ExportType = ExportType.base,
        image_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._image_options = image_options or {}
        self._values, self._model, self._seed = values, values.model, seed
        self._description, self._base = description, description.source
        self._tokenizer, self._stop_ids, self._tokens = tokenizer, stop_ids, tokens
        self._dtype = _TYPES.get(export_type)
        self._plain = merged_shape(self._model, description, tokens)
        self._parameters = {name for name, _ in self._plain.named_parameters(remove_duplicate=False)}

    def adapter(self, folder: Path | None) -> None:
        save_adapter(self._model, self._values, self._description, folder)
        if folder is not None:
            self._write_tokenizer_and_stops(folder)
            if (head := self._description.score_head) is not None:
                head.record(folder)

    def whole(self, folder: Path | None) -> None:
        """Write the whole model, with any adapter merged in."""
        if folder is None:
            for names in self._layers() if self._values.needs_all_ranks else ():
                self._fetched(names)
            return
        side_files.copy_model_files(self._base, folder)
        dtype = None if self._dtype is None else str(self._dtype).removeprefix("torch.")
        side_files.patch_config(self._description, self._plain, dtype, folder)
        self._write_tokenizer_and_stops(folder)
        groups = self._from_scratch() if self._base.random_init else self._patched()
        _write_weights(groups, folder, _FILE_BYTES if self._values.is_held_whole else _LEAN_FILE_BYTES)

    def advise(self) -> None:
        types = [self._stored.dtype(name) or self._declared_type for name in self._stored.names]
        if self._dtype is torch.float32 and types.count(torch.float32) < len(types) / 2:
            warn(
                "The export is in fp32, and its base is not. Loading it in 16 bits, as most servers do, can round a "
                "small update away. To keep the update there, and to halve the size, add export.dtype=base."
            )

    def _write_tokenizer_and_stops(self, folder: Path) -> None:
        side_files.write_processor(self._base, self._image_options, folder)
        side_files.write_tokenizer(self._base, self._tokenizer, folder)
        if (head := self._description.score_head) is not None:
            side_files.write_score_head(self._base, head, self._plain, self._tokenizer, folder)
        else:
            side_files.write_stops(self._base, self._tokenizer, self._model.generation_config, self._stop_ids, folder)

    @property
    def _declared_type(self) -> torch.dtype:
        """Return the base's type for the tensors that it stores quantized, or has no files for."""
        config = self._description.config
        if (declared := config.dtype or config.get_text_config().dtype) in _TYPES.values():
            return declared
        return torch.float32 if self._base.random_init else torch.bfloat16

    def _layers(self) -> list[list[str]]:
        return by_layer(self._plain.state_dict())

    @functools.cached_property
    def _stored(self) -> StoredTensors:
        return StoredTensors(self._base, weight_files(self._base))

    def _untied(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self._plain.all_tied_weights_keys.get(name) not in names]

    def _fetched(self, names: Sequence[str]) -> Tensors:
        """Return the run's values for these base tensors and their adapters, where it has them."""
        wanted = (own for name in self._untied(names) for own in (name, *adapter_tensors(self._model, name)))
        return {name: self._values[name] for name in wanted if name in self._values}

    def _trained(self, names: Sequence[str], stored_as: Sequence[str] = ()) -> Tensors:
        """Return merged tensors by the model's names. Frozen ones that the run lacks or rounded come from the base."""
        own, untied = self._fetched(names), self._untied(names)
        narrowed = [name for name in untied if name in own and own[name].dtype is torch.bfloat16]
        lacking = [name for name in untied if name not in own]
        if lacking or (narrowed and not all(map(self._stored.is_bf16, stored_as))):
            originals, tables = self._originals(stored_as), ModelTraits(self._plain).token_tables
            for name in {*lacking, *narrowed} & originals.keys():
                own[name] = self._tokens.grown(originals[name]) if name in tables else originals[name]
        found = {
            name: merged(self._model, name, own.pop(name), [own[part] for part in adapter_tensors(self._model, name)])
            for name in untied
            if name in own
        }
        ties = self._plain.all_tied_weights_keys
        return found | {name: found[ties[name]] for name in names if ties.get(name) in found}

    def _patched(self) -> Iterator[Tensors]:
        stored, homes = self._stored, stored_names(self._plain, self._stored.names)
        new_tensors = self._description.new_tensors
        homes = {name: home for name, home in homes.items() if home.target not in new_tensors}
        sources = {name: name for name in homes}
        for name, (target, source) in self._untied_halves(homes).items():
            homes[name] = StoredName(target, None, 0)
            sources[name] = source
        by_target: dict[str, list[str]] = {}
        for name, home in homes.items():
            by_target.setdefault(home.target, []).append(name)
        for layer in self._layers():
            names = [name for target in layer for name in by_target.get(target, ())]
            trained = self._trained(layer, [sources[name] for name in names])
            yield {name: self._cast(trained[name], StoredName(name, None, 0)) for name in new_tensors if name in layer}
            new = self._as_in_base(trained, {name: homes[name] for name in names})
            del trained
            yield {name: self._cast(new.pop(name), homes[name], sources[name]) for name in names}

        # What the base's own config would load, and the run's does not, is no longer part of the model.
        whole = ModelDescription(replace(self._base, config={}))
        cut = stored_names(whole.model, stored.names) if self._base.config or new_tensors else {}
        towers = tower_merger(self._model, self._description, stored.names)
        for name in stored.names:
            if name not in homes and name not in cut:
                tensor = stored[name]
                dtype = stored.dtype(name) or self._declared_type
                yield {name: rounded(towers[name](tensor), dtype, name, tensor) if name in towers else tensor.to(dtype)}

    def _untied_halves(self, homes: dict[str, StoredName]) -> dict[str, tuple[str, str]]:
        """Return the tensors that the base's files lack because they were tied, and that the adapter has untied.

        Each one's name in the export maps to its name in the model, and to the stored tensor that it was tied to.
        """
        stored_as = {home.target: name for name, home in homes.items()}
        halves = {}
        for pair in self._description.model.all_tied_weights_keys.items() - self._plain.all_tied_weights_keys.items():
            for half, other in (pair, pair[::-1]):
                if half not in stored_as and other in stored_as:
                    [name] = as_stored(self._plain, {half: self._plain.get_parameter(half)})
                    halves[name] = half, stored_as[other]
        return halves

    def _originals(self, stored_as: Sequence[str]) -> Tensors:
        if self._base.random_init:
            return self._initial_weights
        found = as_loaded(self._reader, {name: self._stored[name] for name in stored_as})
        ties = self._reader.all_tied_weights_keys.items()
        found = {source: found[target] for target, source in ties if target in found} | found
        return {target: found[source] for target, source in ties if source in found} | found

    @functools.cached_property
    def _initial_weights(self) -> Tensors:
        """Draw the random initialisation again, as the run drew it."""
        torch.manual_seed(self._seed)
        return self._description.loaded_model().state_dict()

    @functools.cached_property
    def _reader(self) -> PreTrainedModel:
        return self._description.new_model()

    def _as_in_base(self, layer: Tensors, homes: dict[str, StoredName]) -> Tensors:
        """Return a layer's tensors under the base's names, which transformers' reverse conversion may not give."""
        found = {name: layer[home.target] for name, home in homes.items() if home.pattern is None}
        if len(found) == len(homes):
            return found
        split = as_stored(self._plain, dict(layer))
        by_home = {home: split[name] for name, home in stored_names(self._plain, split).items()}
        for name, home in homes.items():
            if name not in found:
                shape = self._stored.shape(name)
                choices = (split.get(name), by_home.get(home), layer[home.target])
                fitting = next((tensor for tensor in choices if tensor is not None and tensor.shape == shape), None)
                if fitting is None:
                    raise UserError(f"transformers cannot convert {home.target} back to the base's {name}.")
                found[name] = fitting
        return found

    def _from_scratch(self) -> Iterator[Tensors]:
        ties = self._plain.all_tied_weights_keys
        for layer in self._layers():
            tensors = {name: t for name, t in self._trained(layer).items() if name not in ties}
            cast = {name: self._cast(t, StoredName(name, None, 0)) for name, t in tensors.items()}
            yield as_stored(self._plain, cast)
        if Architecture(self._plain.config).is_wrapper:
            torch.manual_seed(self._seed)
            whole = random_model(self._base, self._plain.config)
            own = self._plain.state_dict().keys() | whole.all_tied_weights_keys.keys()
            yield as_stored(whole, {name: t for name, t in whole.state_dict().items() if name not in own})

    def _cast(self, tensor: Tensor, home: StoredName, stored_as: str | None = None) -> Tensor:
        """Return a tensor in the export's type. A buffer is not trained, so it never gets a narrower type."""
        if not tensor.is_floating_point():
            return tensor
        is_buffer = home.target not in self._parameters
        if self._dtype is not None and (not is_buffer or self._dtype is torch.float32):
            dtype = self._dtype
        elif stored_as is None:
            dtype = tensor.dtype if is_buffer else self._declared_type
        else:
            dtype = self._stored.dtype(stored_as) or self._declared_type
        if dtype is tensor.dtype:
            return tensor
        # Tied tensors go by one name, so that they are rounded alike.
        name = f"{self._plain.all_tied_weights_keys.get(home.target, home.target)} {stored_as if home.pattern else ''}"
        cast = rounded(tensor, dtype, name, None if stored_as is None else self._stored[stored_as])
        if dtype is torch.float16 and (cast.isinf() & tensor.isfinite()).any():
            raise UserError(f"{home.target} is too large for fp16. Run the same command with export.dtype=bf16.")
        return cast


def _write_weights(groups: Iterable[Tensors], folder: Path, limit: int) -> None:
    files: list[list[str]] = []
    pending: Tensors = {}
    memories: set[int] = set()
    total = written = 0

    def close() -> None:
        save_tensors(pending, folder / f"{len(files)}.part")
        files.append(list(pending))
        pending.clear()
        memories.clear()

    for group in groups:
        for name in list(group):
            tensor = group.pop(name).contiguous()
            # safetensors refuses tensors that overlap, as tied ones do.
            pending[name] = tensor.clone() if tensor.data_ptr() in memories else tensor
            memories.add(tensor.data_ptr())
            total += tensor.nbytes
        if total - written >= limit:
            close()
            written = total
    if pending:
        close()

    homes: dict[str, str] = {}
    for number, names in enumerate(files):
        name = f"model-{number + 1:05d}-of-{len(files):05d}.safetensors" if len(files) > 1 else "model.safetensors"
        (folder / f"{number}.part").rename(folder / name)
        homes |= dict.fromkeys(names, name)
    if len(files) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
