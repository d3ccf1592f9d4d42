"""Checkpoints that a vendor ships in FP8 or MXFP4. They are dequantized as they are read, on any device."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from app.arithmetic import ceil_div
from app.messages import UserError

_SCALES = ("_scale_inv", "_scale")
_ACTIVATION_SCALES = (".activation_scale", ".input_scale", "_activation_scale")
# E2M1, by its four bits.
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Quantization:
    name: str
    block: tuple[int, int] | None = None

    @classmethod
    def of(cls, model: str, settings: Mapping[str, Any]) -> "Quantization | None":
        """From a config.json. Raises for any other kind."""
        found = settings.get("quantization_config") or (settings.get("text_config") or {}).get("quantization_config")
        if not found:
            return None
        method = found.get("quant_method") or "bitsandbytes"
        if method == "mxfp4":
            return cls("MXFP4")
        if method in ("fp8", "fbgemm_fp8") or (method, found.get("format")) == (
            "compressed-tensors",
            "float-quantized",
        ):
            groups = (group.get("weights") or {} for group in found.get("config_groups", {}).values())
            block = found.get("weight_block_size") or next(groups, {}).get("block_structure")
            return cls("FP8", (block[0], block[1]) if block else None)
        raise UserError(
            f"{model} is quantized with {method}, which cannot be trained. Only FP8 and MXFP4 are dequantized. "
            "Set model.name_or_path to the unquantized checkpoint that it was made from."
        )

    def parts(self, stored: Collection[str], is_fp8: Callable[[str], bool]) -> dict[str, tuple[str, ...]]:
        """For each tensor of the unquantized model, the stored ones that make it: its values, and any scales."""
        parts: dict[str, tuple[str, ...]] = {}
        for name in stored:
            if name.endswith("_blocks") and (scales := name.removesuffix("_blocks") + "_scales") in stored:
                parts[name.removesuffix("_blocks")] = name, scales
            elif is_fp8(name) and not name.endswith(_SCALES):
                parts[name] = name, *(name + suffix for suffix in _SCALES if name + suffix in stored)
        used = {part for own in parts.values() for part in own}
        return parts | {name: (name,) for name in stored if name not in used and not name.endswith(_ACTIVATION_SCALES)}

    def dequantized(self, name: str, values: Tensor, scales: Tensor | None = None) -> Tensor:
        if scales is None and values.dtype in (*_FP8_TYPES, torch.int8, torch.uint8):
            raise UserError(f"The {self.name} tensor {name} has no scales under a name that Spanloom knows.")
        if scales is None:
            return values
        if values.dtype not in _FP8_TYPES:
            return _from_mxfp4(values, scales)
        scales = (scales.float() - 127).exp2() if scales.dtype is torch.uint8 else scales.float()
        if scales.ndim < 2:
            return values.float() * scales.view(-1, *[1] * (values.ndim - 1))
        for dim in (-2, -1):
            size = values.shape[dim]
            block = self.block[dim] if self.block else 0
            if not block or ceil_div(size, block) != scales.shape[dim]:
                block = ceil_div(size, scales.shape[dim])
            scales = scales.repeat_interleave(block, dim).narrow(dim, 0, size)  # the last block may be short
        return values.float() * scales


def _from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """[experts, out, groups, 16] bytes, with a power of two for each group, to [experts, in, out]. bf16 is exact."""
    table = torch.tensor([*_FP4, *(-value for value in _FP4)])
    by_byte = torch.stack([table.repeat(16), table.repeat_interleave(16)], dim=1)  # the low bits come first
    experts = (
        torch.ldexp(by_byte[own.int()].flatten(-2), powers[..., None].int() - 127).flatten(-2).T.bfloat16()
        for own, powers in zip(blocks, exponents, strict=True)
    )
    return torch.stack(list(experts))
