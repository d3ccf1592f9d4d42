"""A base checkpoint's tensors, under the names that its files have for them."""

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
from app.model.files import require_intact
from app.model.loading import fetching, saved_config
from app.model.quantized import Quantization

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
    """Downloaded if need be. Empty for a random initialisation."""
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
    return None if model.random_init else Quantization.of(model.name_or_path, saved_config(model))


class StoredTensors:
    """Each is read when it is asked for. A quantized one comes dequantized, and its scales are not listed."""

    def __init__(self, model: ModelConfig, files: Sequence[Path]) -> None:
        self._quantization = quantization(model) if files else None
        self._homes: dict[str, Path] = {}
        self._types: dict[str, torch.dtype | None] = {}
        self._unpickled = functools.lru_cache(1)(lambda path: torch.load(path, "cpu", weights_only=True))
        with fetching(model.name_or_path, "weights", "model.name_or_path"):
            for path in files:
                types = self._types_in(path)
                self._homes |= dict.fromkeys(types, path)
                self._types |= types
        self._parts: dict[str, tuple[str, ...]] = {name: (name,) for name in self._homes}
        if self._quantization is not None:
            self._parts = self._quantization.parts(self._homes, lambda name: _is_fp8(self._types[name]))

    @property
    def names(self) -> list[str]:
        return list(self._parts)

    def is_quantized(self, name: str) -> bool:
        return len(self._parts[name]) > 1

    def dtype(self, name: str) -> torch.dtype | None:
        """None if it holds whole numbers. bf16 for a quantized tensor, as that is what vendors quantize."""
        return torch.bfloat16 if self.is_quantized(name) else self._types[name]

    def is_bf16(self, name: str) -> bool:
        """Whether bf16 holds it exactly."""
        return self._types.get(name, torch.bfloat16) in (torch.bfloat16, None)

    def shape(self, name: str) -> torch.Size:
        return self[name].shape

    def __getitem__(self, name: str) -> Tensor:
        return self.share(name, 0, 1)

    def share(self, name: str, number: int, shares: int) -> Tensor:
        """One of some equal shares of a tensor along its first axis, such as one rank's experts."""
        parts = [self._read(part) for part in self._parts[name][:2]]
        if shares > 1:  # one scale may serve all of a tensor
            parts = [part.chunk(shares)[number] if part.shape[:1] == parts[0].shape[:1] else part for part in parts]
        return parts[0] if self._quantization is None else self._quantization.dequantized(name, *parts)

    def _types_in(self, path: Path) -> dict[str, torch.dtype | None]:
        if path.suffix == ".bin":
            return {name: t.dtype if t.is_floating_point() else None for name, t in self._unpickled(path).items()}
        with safe_open(path, "pt") as file:
            return {name: _TYPES.get(file.get_slice(name).get_dtype()) for name in list(file.keys())}

    def _read(self, name: str) -> Tensor:
        """A tensor of a safetensors file maps it, and is read only where it is used."""
        if (path := self._homes[name]).suffix == ".bin":
            return self._unpickled(path)[name]
        with safe_open(path, "pt") as file:
            return file.get_slice(name)[...]


def _is_fp8(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.itemsize == 1


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """With a new file's usual permissions. safetensors alone lets only the owner read it, and servers run as others."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)
