"""This module dequantizes a vendor's FP8 or MXFP4 checkpoint as it is read, on any device."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from app.arithmetic import ceil_div
from app.messages import UserError

CONFIG_KEYS = ("quantization_config", "compression_config")
"""config.json describes a quantization under one of these. Older compressed-tensors checkpoints use the second."""
MODELOPT_FILE = "hf_quant_config.json"
"""NVIDIA's ModelOpt, up to 0.29, describes a quantization in this file alone."""

_SCALES = ("_scale_inv", "_scale", "_weight_scale")
# These serve a quantized forward pass or KV cache, and mean nothing to an unquantized model.
_FOR_INFERENCE = re.compile(r".*([._](activation|input|output)_(scale(_ub)?|zero_point)|\.(q|k|v|kv|prob)_scale)")
_MODELOPT_FP8 = {"FP8": None, "FP8_PER_CHANNEL_PER_TOKEN": None, "FP8_PB_WO": (128, 128)}
_COMPRESSED_FP8 = ("float-quantized", "naive-quantized", "mixed-precision", "dense")
# E2M1, by its four bits.
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FIX = "Set model.name_or_path to the unquantized checkpoint that it was made from."

Types = Mapping[str, torch.dtype]


@dataclass(frozen=True)
class Quantization:
    name: str
    block: tuple[int, int] | None = None

    @classmethod
    def of(cls, model: str, config: Mapping[str, Any]) -> "Quantization | None":
        """Read the quantization from a config.json, and refuse any but FP8 and MXFP4."""
        sections = (config, config.get("text_config") or {})
        found = next((section[key] for section in sections for key in CONFIG_KEYS if section.get(key)), None)
        if found is None:
            return None
        if "config_groups" in found.get("quantization_config", ()):  # the first compressed-tensors nested its settings
            found = found | found["quantization_config"]
        method = str(found.get("quant_method") or _implied_method(found)).lower()
        if method == "mxfp4":
            return cls("MXFP4")
        if method in ("fp8", "fbgemm_fp8"):
            return cls("FP8", _pair(found.get("weight_block_size")))
        if method.startswith("modelopt"):
            return cls.of_modelopt(model, found)
        if method in ("compressed-tensors", "compressed_tensors", "sparseml"):
            return cls._of_compressed_tensors(model, found)
        raise _unsupported(model, method)

    @classmethod
    def of_modelopt(cls, model: str, settings: Mapping[str, Any]) -> "Quantization":
        """Read ModelOpt's settings, from config.json or from its own file. With none named, the tensors decide."""
        algorithm = str((settings.get("quantization") or settings).get("quant_algo") or "FP8").upper()
        if algorithm not in _MODELOPT_FP8:
            raise _unsupported(model, f"ModelOpt's {algorithm}")
        return cls("FP8", _MODELOPT_FP8[algorithm])

    @classmethod
    def _of_compressed_tensors(cls, model: str, settings: Mapping[str, Any]) -> "Quantization":
        form = settings.get("format") or "dense"
        if (sparse_form := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            form = sparse_form
        schemes = [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
        others = {f"{own.get('type', 'float')}{own.get('num_bits', 8)}" for own in schemes} - {"float8"}
        if form not in _COMPRESSED_FP8 or (others and form != "dense"):
            raise _unsupported(model, f"compressed-tensors ({', '.join([form, *sorted(others)])})")
        return cls("FP8", next(filter(None, (_pair(own.get("block_structure")) for own in schemes)), None))

    def parts(self, model: str, stored: Types) -> dict[str, tuple[str, ...]]:
        """Map each tensor of the unquantized model to the stored names of its values, scales and zero points."""
        parts: dict[str, tuple[str, ...]] = {}
        for name in codes(stored):
            scales = [name + suffix for suffix in _SCALES if name + suffix in stored]
            if name.endswith("_blocks") and (exponents := name.removesuffix("_blocks") + "_scales") in stored:
                parts[name.removesuffix("_blocks")] = name, exponents
            elif not stored[name].is_floating_point or stored[name] is torch.float4_e2m1fn_x2:
                raise UserError(f"{model} is said to be in {self.name}, but {_described(name, stored)}. {_FIX}")
            elif len(scales) != 1:
                raise UserError(f"{model}'s FP8 tensor {name} has no scales in a form that Spanloom knows. {_FIX}")
            else:
                parts[name] = name, *scales, *({f"{name}_zero_point"} & stored.keys())
        used = {part for own in parts.values() for part in own}
        return parts | {name: (name,) for name in stored if name not in used and not _FOR_INFERENCE.fullmatch(name)}

    def dequantized(self, name: str, values: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Tensor:
        if not values.is_floating_point():
            return _from_mxfp4(values, scales)
        if zero_points is not None and zero_points.float().any():
            raise UserError(f"The FP8 tensor {name} has zero points, which Spanloom does not apply. {_FIX}")
        scales = (scales.float() - 127).exp2() if scales.dtype is torch.uint8 else scales.float()
        return values.float() * self._spread(name, scales, values.shape)

    def _spread(self, name: str, scales: Tensor, shape: torch.Size) -> Tensor:
        """Return the scales of a tensor, of its rows or of its blocks in a shape that broadcasts to the tensor's."""
        if scales.numel() == 1 or scales.shape == shape[:1]:
            return scales.reshape(-1, *[1] * (len(shape) - 1))
        misfit = UserError(f"The FP8 tensor {name} is {list(shape)}, and its scales are {list(scales.shape)}. {_FIX}")
        if len(shape) == 2 and scales.shape[1::2] == (1, 1):  # ModelOpt keeps an axis for the inside of a block
            scales = scales[:, 0, :, 0]
        if scales.ndim != len(shape) or len(shape) < 2:
            raise misfit
        for dim in (-2, -1):
            size, count = shape[dim], scales.shape[dim]
            if self.block and ceil_div(size, self.block[dim]) == count:
                scales = scales.repeat_interleave(self.block[dim], dim).narrow(dim, 0, size)  # the last may be short
            elif size % count == 0:
                scales = scales.repeat_interleave(size // count, dim)
            else:
                raise misfit
        return scales


def codes(stored: Types) -> list[str]:
    """Return the names of the tensors that hold a quantizer's codes, which are not the weights' values."""

    def holds_codes(name: str, dtype: torch.dtype) -> bool:
        if dtype.is_floating_point:
            return dtype.itemsize == 1 and not name.endswith((*_SCALES, "_scales", "_zero_point"))
        # Other integer tensors are buffers, such as GPT-2's causal mask.
        is_scaled = any(name + suffix in stored for suffix in _SCALES)
        return is_scaled or name.endswith((".weight", "_proj", "_blocks"))

    return [name for name, dtype in stored.items() if holds_codes(name, dtype)]


def undeclared(model: str, name: str, stored: Types) -> UserError:
    return UserError(
        f"{model} is quantized: {_described(name, stored)}. Neither config.json nor {MODELOPT_FILE} says how, so it "
        f"cannot be dequantized. {_FIX}"
    )


def _described(name: str, stored: Types) -> str:
    kind = str(stored[name]).removeprefix("torch.")
    return f"its tensor {name} is in {f'FP8 ({kind})' if kind.startswith('float8') else kind}"


def _unsupported(model: str, method: str) -> UserError:
    return UserError(
        f"{model} is quantized with {method}, which cannot be trained. Only FP8 and MXFP4 are dequantized. {_FIX}"
    )


def _implied_method(settings: Mapping[str, Any]) -> str:
    """Return the method of settings that were written before their makers named one."""
    if settings.keys() & {"quant_algo", "quantization"}:
        return "modelopt"
    if settings.keys() & {"config_groups", "sparsity_config", "format"}:
        return "compressed-tensors"
    return "bitsandbytes" if settings.keys() & {"load_in_4bit", "load_in_8bit"} else "an unnamed method"


def _pair(block: list[int] | str | None) -> tuple[int, int] | None:
    """Return a block's height and width. Older compressed-tensors checkpoints write them as "128x128"."""
    sizes = block.split("x") if isinstance(block, str) else block
    return (int(sizes[0]), int(sizes[1])) if sizes else None


def _from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """Decode [experts, out, groups, 16] bytes, with an exponent for each group, to [experts, in, out] in exact bf16."""
    table = torch.tensor([*_FP4, *(-value for value in _FP4)])
    by_byte = torch.stack([table.repeat(16), table.repeat_interleave(16)], dim=1)  # the low bits come first
    experts = (
        torch.ldexp(by_byte[own.int()].flatten(-2), powers[..., None].int() - 127).flatten(-2).T.bfloat16()
        for own, powers in zip(blocks, exponents, strict=True)
    )
    return torch.stack(list(experts))
