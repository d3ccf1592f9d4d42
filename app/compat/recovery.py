"""What going on after a failed pass needs of torch."""

import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule


def fsdp_can_recover() -> bool:
    """torch 2.13 can reset FSDP after an exception in a forward or backward pass. 2.11 cannot."""
    return hasattr(FSDPModule, "reset_iter_state") and hasattr(dist, "all_gather_single")


def compiler_failure(error: BaseException) -> BaseException | None:
    """If torch.compile raised `error`, the cause that it wraps, such as a missing C++ compiler."""
    from torch._dynamo.exc import TorchDynamoException

    return getattr(error, "inner_exception", error) if isinstance(error, TorchDynamoException) else None
