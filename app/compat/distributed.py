"""This module wraps what DTensor and FSDP2 keep private, or change between versions of torch."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.torch_version import TorchVersion


def local_slices(tensor: DTensor) -> tuple[slice, ...]:
    """Return this rank's slices, for any placements. `distribute_tensor` would first copy everything to the GPU."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def fsdp_can_recover() -> bool:
    """Tell whether FSDP can be reset after a forward or backward pass raises. torch 2.13 can, and 2.11 cannot."""
    return hasattr(FSDPModule, "reset_iter_state") and hasattr(dist, "all_gather_single")


def fsdp_takes_integers() -> bool:
    """Before torch 2.12.1, FSDP2 raises on a parameter that is not a float, and would cast it to bf16."""
    return TorchVersion(torch.__version__) >= "2.12.1"


def compiler_failure(error: BaseException) -> BaseException | None:
    """Return the cause of a torch.compile error, such as a missing C++ compiler, or None for any other error."""
    from torch._dynamo.exc import TorchDynamoException

    return getattr(error, "inner_exception", error) if isinstance(error, TorchDynamoException) else None
