"""Under expert parallelism (EP), each rank of a group holds some of each layer's experts, and tokens travel to them.

An expert tensor becomes a DTensor of its whole shape, split along the experts' axis, so checkpoints and the export
see the same names and shapes at any EP degree. FSDP then shards each rank's part over the ranks that have the same
experts. All ranks of a group must make every forward and backward pass together.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from app.messages import drop_from_log
from app.model.experts.function import Compute, unsorted, use_own_function

# The export gathers each expert tensor over FSDP's ranks and then over EP's. On every rank, torch calls that slow.
drop_from_log("torch.distributed.tensor._redistribute", "sequential all_gather")


def split_experts(experts: nn.Module, ranks: DeviceMesh) -> None:
    for name, whole in list(experts.named_parameters(recurse=False)):
        own = whole.detach().chunk(ranks.size())[ranks.get_local_rank()].clone()
        own = own if own.is_meta else own.to(ranks.device_type)
        experts.register_parameter(name, nn.Parameter(DTensor.from_local(own, ranks, [Shard(0)]), whole.requires_grad))
    use_own_function(experts, functools.partial(_dispatch, ranks.get_group()))


@torch.compiler.disable  # the sizes of its messages follow from the routing
def _dispatch(group: dist.ProcessGroup, rows: Tensor, counts: Tensor, compute: Compute) -> Tensor:
    arriving = torch.empty_like(counts)  # from each rank in turn, for each of this rank's experts
    dist.all_to_all_single(arriving, counts, group=group)
    sent, received = torch.stack([counts, arriving]).view(2, group.size(), -1).sum(dim=2).tolist()
    rows = _AllToAll.apply(rows, sent, received, group)

    own_counts = arriving.view(group.size(), -1).sum(dim=0)
    own_ids = torch.arange(len(own_counts), device=rows.device).repeat(group.size())
    order = own_ids.repeat_interleave(arriving, output_size=len(rows)).argsort(stable=True)
    return _AllToAll.apply(unsorted(compute(rows[order], own_counts), order), received, sent, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None
