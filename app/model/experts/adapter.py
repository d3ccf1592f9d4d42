"""`lora.experts`: a low-rank pair for each expert and projection, and its form in peft's files.

peft's own `target_parameters` forms W + BA for all experts in each pass, and cannot be split over ranks. Here a
projection NAME gets NAME_lora_A [experts, rank, in] and NAME_lora_B [experts, out, rank], on the stock module.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from app.model.traits import ModelTraits, expert_projections


class AdaptedProjection(NamedTuple):
    name: str
    """Of the base model's tensor."""
    peft_module: str
    """peft wraps the experts once for each projection, the first innermost."""

    @property
    def names(self) -> dict[str, str]:
        """peft's name for each of the two factors, by its name in the model."""
        return {f"{self.name}_lora_{factor}": f"{self.peft_module}.lora_{factor}.weight" for factor in "AB"}


def add_expert_adapters(model: PreTrainedModel, rank: int, scaling: float) -> None:
    for experts in ModelTraits(model).experts.values():
        for name in expert_projections(experts):
            weight = experts.get_parameter(name)
            count, outputs, inputs = (weight.mT if experts.is_transposed else weight).shape
            for factor, shape in {"A": (count, rank, inputs), "B": (count, outputs, rank)}.items():
                experts.register_parameter(f"{name}_lora_{factor}", nn.Parameter(torch.empty(shape, device="meta")))
        vars(experts)["lora_scaling"] = scaling


def adapted_projections(model: PreTrainedModel) -> Iterator[AdaptedProjection]:
    for path, experts in ModelTraits(model).experts.items():
        if hasattr(experts, "lora_scaling"):
            first, second = expert_projections(experts)
            yield AdaptedProjection(f"{path}.{first}", f"{path}.base_layer")
            yield AdaptedProjection(f"{path}.{second}", path)


def expert_delta(experts: Any, a: Tensor, b: Tensor) -> Tensor:
    """The change to a projection, for the merged export."""
    delta = (b @ a).mul_(experts.lora_scaling)
    return delta.mT if experts.is_transposed else delta


def to_peft(name: str, factor: Tensor) -> Tensor:
    """peft stores A as [experts * rank, in], and B as [out, rank * experts]."""
    return factor.flatten(0, 1) if name.endswith("A") else factor.permute(1, 2, 0).flatten(1)


def from_peft(name: str, stored: Tensor, experts: int) -> Tensor:
    if name.endswith("A"):
        return stored.unflatten(0, (experts, -1))
    return stored.unflatten(1, (-1, experts)).permute(2, 0, 1)
