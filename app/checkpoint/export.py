"""The trained model as a folder that can stand wherever its base stood. It is written a layer at a time.

The base's files say which tensors there are, and under which names. Each that the model loaded gets its new values,
and any other, such as a vision tower's or an MTP head's, is carried over as it is.
"""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from app.checkpoint import side_files
from app.checkpoint.values import ModelValues
from app.compat.models import StoredName, as_stored, stored_names
from app.config import ExportType
from app.config.resolved import ModelSpec
from app.messages import UserError, say
from app.model.build import PendingModel, with_new_tokens
from app.model.loading import empty_model, load_config, load_model, random_model
from app.model.lora import adapter_tensors, merged, save_adapter
from app.model.stored import StoredTensors, save_tensors, weight_files
from app.model.traits import Architecture, ModelTraits, by_layer
from app.model.vocabulary import NewTokens
from app.model.weights import as_loaded

# The bytes after which a file is closed. A file's tensors are all in host memory at once.
_FILE_BYTES, _LEAN_FILE_BYTES = 2**33, 2**28
_TYPES = {ExportType.fp32: torch.float32, ExportType.bf16: torch.bfloat16, ExportType.fp16: torch.float16}

Tensors = dict[str, Tensor]


class Exporter:
    """Every rank makes the same calls. Only the main rank gives a folder."""

    def __init__(
        self,
        values: ModelValues,
        spec: ModelSpec,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Sequence[int],
        tokens: NewTokens,
        export_type: ExportType = ExportType.fp32,
    ) -> None:
        self._values, self._model, self._spec, self._base = values, values.model, spec, spec.base
        self._tokenizer, self._stop_ids, self._tokens = tokenizer, stop_ids, tokens
        self._dtype = _TYPES.get(export_type)
        self._plain = with_new_tokens(PendingModel(empty_model(spec.base, load_config(spec.base))), tokens).model
        self._parameters = {name for name, _ in self._plain.named_parameters(remove_duplicate=False)}

    def adapter(self, folder: Path | None) -> None:
        save_adapter(self._model, self._values, self._base, folder)
        if folder is not None:
            self._write_tokenizer_and_stops(folder)

    def whole(self, folder: Path | None) -> None:
        """With any adapter merged in."""
        if folder is None:
            for names in self._layers() if self._values.needs_all_ranks else ():
                self._fetched(names)
            return
        side_files.copy_model_files(self._base, folder)
        dtype = None if self._dtype is None else str(self._dtype).removeprefix("torch.")
        side_files.patch_config(self._base, self._plain.config, dtype, folder)
        self._write_tokenizer_and_stops(folder)
        groups = self._from_scratch() if self._base.random_init else self._patched()
        _write_weights(groups, folder, _FILE_BYTES if self._values.is_held_whole else _LEAN_FILE_BYTES)

    def advise(self) -> None:
        types = [self._stored.dtype(name) for name in self._stored.names]
        if self._dtype is torch.float32 and types.count(torch.float32) < len(types) / 2:
            say("The export is in fp32, and its base is not. To halve its size, add export.dtype=base.")

    def _write_tokenizer_and_stops(self, folder: Path) -> None:
        side_files.write_tokenizer(self._base, self._tokenizer, folder)
        side_files.write_generation_config(self._base, self._model.generation_config, self._stop_ids, folder)

    def _layers(self) -> list[list[str]]:
        return by_layer(self._plain.state_dict())

    @functools.cached_property
    def _stored(self) -> StoredTensors:
        return StoredTensors(self._base, weight_files(self._base))

    def _untied(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self._plain.all_tied_weights_keys.get(name) not in names]

    def _fetched(self, names: Sequence[str]) -> Tensors:
        """What the run has of these tensors of the base model, and of their adapters."""
        wanted = (own for name in self._untied(names) for own in (name, *adapter_tensors(self._model, name)))
        return {name: self._values[name] for name in wanted if name in self._values}

    def _trained(self, names: Sequence[str], stored_as: Sequence[str] = ()) -> Tensors:
        """Under the model's own names. A frozen tensor that the run lacks, or has rounded, is the base's own."""
        own, untied = self._fetched(names), self._untied(names)
        rounded = [name for name in untied if name in own and own[name].dtype is torch.bfloat16]
        lacking = [name for name in untied if name not in own]
        if lacking or (rounded and not all(map(self._stored.is_bf16, stored_as))):
            originals, tables = self._originals(stored_as), ModelTraits(self._plain).token_tables
            for name in {*lacking, *rounded} & originals.keys():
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
        by_target: dict[str, list[str]] = {}
        for name, home in homes.items():
            by_target.setdefault(home.target, []).append(name)
        for layer in self._layers():
            names = [name for target in layer for name in by_target.get(target, ())]
            new = self._as_in_base(self._trained(layer, names), {name: homes[name] for name in names})
            yield {name: self._cast(name, new[name], stored.dtype(name), homes[name].target) for name in names}

        # What the base's own config would load, and the overridden one does not, is no longer part of the model.
        whole = replace(self._base, config={})
        cut = stored_names(empty_model(whole, load_config(whole)), stored.names) if self._base.config else {}
        for name in stored.names:
            if name not in homes and name not in cut:
                yield {name: stored[name].bfloat16() if stored.is_quantized(name) else stored[name]}

    def _originals(self, stored_as: Sequence[str]) -> Tensors:
        if self._base.random_init:
            return self._initial_weights
        found = as_loaded(self._reader, {name: self._stored[name] for name in stored_as})
        ties = self._reader.all_tied_weights_keys.items()
        return {source: found[target] for target, source in ties if target in found} | found

    @functools.cached_property
    def _initial_weights(self) -> Tensors:
        """A random initialisation is drawn again, as the run drew it."""
        torch.manual_seed(self._spec.seed)
        return load_model(self._base, load_config(self._base)).state_dict()

    @functools.cached_property
    def _reader(self) -> PreTrainedModel:
        return empty_model(self._base, load_config(self._base))

    def _as_in_base(self, layer: Tensors, homes: dict[str, StoredName]) -> Tensors:
        """transformers splits or transposes some tensors back, but not always under the names that the base has."""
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
            cast = {name: self._cast(name, t, t.dtype, name) for name, t in tensors.items()}
            yield as_stored(self._plain, cast)
        if Architecture(self._plain.config).is_wrapper:
            whole = random_model(self._base, self._plain.config)
            own = self._plain.state_dict().keys() | whole.all_tied_weights_keys.keys()
            yield as_stored(whole, {name: t for name, t in whole.state_dict().items() if name not in own})

    def _cast(self, name: str, tensor: Tensor, in_base: torch.dtype | None, target: str) -> Tensor:
        """A buffer is not trained, so it is never rounded."""
        if not tensor.is_floating_point():
            return tensor
        keeps_type = self._dtype is None or (target not in self._parameters and self._dtype is not torch.float32)
        cast = tensor.to((in_base if keeps_type else self._dtype) or tensor.dtype)
        if cast.dtype is torch.float16 and (cast.isinf() & tensor.isfinite()).any():
            raise UserError(f"{name} is too large for fp16. Run the same command with export.dtype=bf16.")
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
