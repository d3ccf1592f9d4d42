"""This module shards a model's weights, gradients and optimizer state over the ranks with FSDP2."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from app.compat.distributed import fsdp_can_recover
from app.model.forward import ModelWithLoss
from app.model.traits import ModelTraits
from app.model.weights.reading import local_part
from app.parallel.collectives import CollectiveLog
from app.parallel.experts import split_experts
from app.parallel.mesh import Mesh


class Sharded:
    """Shards reduce their gradients in each pass, so no rank holds whole ones. Replicas all-reduce once in a step."""

    def __init__(self, loss_model: ModelWithLoss, mesh: Mesh, log: CollectiveLog) -> None:
        self.gradient_divisor, self.gradient_copies = mesh.size, mesh.size // mesh.topology.shards
        # Under EP the size of each message follows from the routing, which a dummy batch could not repeat.
        self.can_recover = fsdp_can_recover() and mesh.topology.ep == 1
        self._log, self._recovered = log, False
        ranks = mesh.new_fsdp_mesh()
        policy = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if loss_model.bf16 else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        self._ep = mesh.topology.ep
        self._of_experts = _shard_experts(loss_model, mesh, policy) if self._ep > 1 else []
        # The root comes last, and holds the embeddings and the head, which may be tied.
        modules = [*reversed(ModelTraits(loss_model.model).decoder_layers), loss_model]
        self._units: list[Any] = [fully_shard(module, mesh=ranks, mp_policy=policy) for module in modules]
        self._root = self._units[-1]
        for method in ("stock_losses", "generate"):
            register_fsdp_forward_method(loss_model, method)
        if self.can_recover:
            for number, unit in enumerate(self._units):
                unit.set_custom_all_gather(_Logged(log, ("all_gather", number), dist.all_gather_single))
                unit.set_custom_reduce_scatter(_Logged(log, ("reduce_scatter", number), dist.reduce_scatter_single))

    @contextmanager
    def computing(self) -> Iterator[None]:
        yield
        if self._recovered:
            self._root.reset_iter_state()  # drops the sums that still wait for a skipped all-reduce
            self._recovered = False
        self._root.reshard()

    def start_pass(self, last: bool) -> None:
        # Without a backward pass the root stays gathered. A rank that recovers would then gather it alone.
        self._root.reshard()
        self._root.set_requires_all_reduce(last)

    def recover(self) -> None:
        self._root.reset_iter_state()
        self._recovered = True
        for number, unit in enumerate(self._units):
            if self._log.has_joined(("reduce_scatter", number)):  # and so the all-reduce across replicas too
                unit.set_requires_all_reduce(False, recurse=False)

    def copy_to_write(self, master: nn.Parameter) -> Tensor | None:
        """FSDP casts each shard as it gathers it, and keeps no copy."""
        return None

    def finish_gradients(self) -> None:
        """Divide the experts' gradients by the EP size. FSDP has averaged them over only one rank of each EP group.

        `set_gradient_divide_factor` would do the same, but on gloo it divides twice where a unit has one rank.
        """
        for parameter in self._of_experts:
            if parameter.grad is not None:
                local_part(parameter.grad).div_(self._ep)


def _shard_experts(loss_model: ModelWithLoss, mesh: Mesh, policy: MixedPrecisionPolicy) -> list[nn.Parameter]:
    """Make each layer's experts an FSDP unit, over the ranks that have the same experts. Return their parameters."""
    ranks = mesh.new_expert_mesh()
    holders = ranks["replicate", "shard"] if ranks.ndim == 3 else ranks["shard"]
    layers = ModelTraits(loss_model.model).experts.values()
    for experts in layers:
        split_experts(experts, ranks["ep"])
        fully_shard(experts, mesh=holders, mp_policy=policy)
    return [parameter for experts in layers for parameter in experts.parameters()]


@dataclass(frozen=True)
class _Logged:
    """FSDP calls this in place of its own all-gather or reduce-scatter, so that the log counts the collective."""

    log: CollectiveLog
    kind: tuple[str, int]
    collective: Callable[..., dist.Work | None]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> dist.Work | None:
        return self.log.join(self.kind, output_tensor, lambda: self.collective(output_tensor, input_tensor, **options))
