"""This module reads a base checkpoint's tensors, under the names that its files have for them."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from app.compat.models import find_file
from app.config import ModelConfig
from app.model.weights.dequantize import MODELOPT_FILE, Quantization, codes, undeclared
from app.model.weights.loading import fetching, require_intact, saved_config

_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


def weight_files(model: ModelConfig) -> list[Path]:
    """Return the weight files, downloaded if need be. A random initialisation has none."""
    if model.random_init:
        return []
    with fetching(model.name_or_path, "weights", "model.name_or_path") as location:

        def find(name: str, required: bool = False) -> Path | None:
            found = find_file(location, name, model.revision, required)
            require_intact([Path(found)] if found else [])
            return Path(found) if found else None

        named = saved_config(model).get("transformers_weights")
        for name in [named] if named else _USUAL_FILES:
            if (found := find(name)) is None:
                continue
            if not name.endswith(".index.json"):
                return [found]
            shards = sorted(set(json.loads(found.read_bytes())["weight_map"].values()))
            return [find(shard, required=True) or Path(shard) for shard in shards]
        raise OSError(f"it has no {named or _USUAL_FILES[0]}")


def quantization(model: ModelConfig) -> Quantization | None:
    """Return how the stored tensors are quantized, if any are. This refuses those that cannot be dequantized."""
    return StoredTensors(model, weight_files(model)).quantization


def _declared_quantization(model: ModelConfig) -> Quantization | None:
    if declared := Quantization.of(model.name_or_path, saved_config(model)):
        return declared
    if found := find_file(str(Path(model.name_or_path).expanduser()), MODELOPT_FILE, model.revision, required=False):
        require_intact([Path(found)])
        return Quantization.of_modelopt(model.name_or_path, json.loads(Path(found).read_bytes()))
    return None


class StoredTensors:
    """Each tensor is read on demand. A quantized tensor comes dequantized, and its scales are not listed."""

    def __init__(self, model: ModelConfig, files: Sequence[Path]) -> None:
        self._homes: dict[str, Path] = {}
        self._types: dict[str, torch.dtype] = {}
        self._unpickled = functools.lru_cache(1)(lambda path: torch.load(path, "cpu", weights_only=True))
        with fetching(model.name_or_path, "weights", "model.name_or_path"):
            for path in files:
                types = _types_in(path)
                self._homes |= dict.fromkeys(types, path)
                self._types |= types
            # The tensors say whether a checkpoint is quantized. Its settings may be stale or missing.
            quantized = codes(self._types)
            self.quantization = _declared_quantization(model) if quantized else None
        self._parts: dict[str, tuple[str, ...]] = {name: (name,) for name in self._homes}
        if self.quantization is not None:
            self._parts = self.quantization.parts(model.name_or_path, self._types)
        elif quantized:
            raise undeclared(model.name_or_path, quantized[0], self._types)

    @property
    def names(self) -> list[str]:
        return list(self._parts)

    def is_quantized(self, name: str) -> bool:
        return len(self._parts[name]) > 1

    def dtype(self, name: str) -> torch.dtype | None:
        """Return the stored dtype, or None for a quantized tensor."""
        return None if self.is_quantized(name) else self._types[name]

    def is_bf16(self, name: str) -> bool:
        """Return whether bf16 holds the stored tensor exactly, as it does MXFP4's, or the tensor is never rounded."""
        dtype = self._types.get(name, torch.bfloat16)
        return dtype is torch.bfloat16 or not dtype.is_floating_point

    def shape(self, name: str) -> torch.Size:
        return self[name].shape

    def __getitem__(self, name: str) -> Tensor:
        return self.share(name, 0, 1)

    def share(self, name: str, number: int, shares: int) -> Tensor:
        """Return one of `shares` equal parts of a tensor along its first axis, such as one rank's experts."""
        parts = [self._read(part) for part in self._parts[name]]
        if shares > 1:  # one scale may serve all of a tensor
            parts = [part.chunk(shares)[number] if part.shape[:1] == parts[0].shape[:1] else part for part in parts]
        return self.quantization.dequantized(name, *parts) if self.quantization and len(parts) > 1 else parts[0]

    def _read(self, name: str) -> Tensor:
        """A tensor from a safetensors file is memory-mapped, so only the parts that are used are read."""
        if (path := self._homes[name]).suffix == ".bin":
            return self._unpickled(path)[name]
        with safe_open(path, "pt") as file:
            return file.get_slice(name)[...]


def _types_in(path: Path) -> dict[str, torch.dtype]:
    """Return the type of each tensor in a file, without reading the values."""
    if path.suffix == ".bin":
        return {name: tensor.dtype for name, tensor in torch.load(path, "meta", weights_only=True).items()}
    with safe_open(path, "pt") as file:
        parts = {name: file.get_slice(name) for name in list(file.keys())}
        return {name: _TYPES.get(part.get_dtype()) or file.get_tensor(name).dtype for name, part in parts.items()}


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Save with a new file's usual permissions. safetensors lets only the owner read, and servers run as others."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)
