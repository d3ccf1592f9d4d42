"""What FSDP2 can do in each version of torch, and how torch.compile fails."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.torch_version import TorchVersion


def fsdp_can_recover() -> bool:
    """torch 2.13 can reset FSDP after an exception in a forward or backward pass. 2.11 cannot."""
    return hasattr(FSDPModule, "reset_iter_state") and hasattr(dist, "all_gather_single")


def fsdp_takes_integers() -> bool:
    """Before torch 2.12.1, FSDP2 raises on a parameter that is not a float, and would cast it to bf16."""
    return TorchVersion(torch.__version__) >= "2.12.1"


def compiler_failure(error: BaseException) -> BaseException | None:
    """If torch.compile raised `error`, the cause that it wraps, such as a missing C++ compiler."""
    from torch._dynamo.exc import TorchDynamoException

    return getattr(error, "inner_exception", error) if isinstance(error, TorchDynamoException) else None
