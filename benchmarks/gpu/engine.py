"""Cases that take one step in this process, to see what a command cannot show on one GPU."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from app.batching.sampler import epoch_steps
from app.config import Config, DatasetConfig, ModelConfig, Precision, TrainConfig
from app.config.resolved import resolve
from app.config.topology import Topology
from app.launch.job import prepare_job
from app.model.weights import gathered
from app.parallel.collectives import CollectiveLog, ContextGroup
from app.parallel.fsdp import Sharded
from app.parallel.mesh import Mesh
from app.training.build import build_engine
from benchmarks.gpu.bench import Bench, Skipped
from benchmarks.workloads import GPU_WORKLOADS


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


def varlen(bench: Bench) -> str:
    """varlen_attn runs in the forward and the backward pass, and no other attention kernel does."""
    with _Operators() as operators:
        _gradient(bench, Mesh(_device()))
    attention = {name: count for name, count in operators.calls.items() if "attn" in name or "attention" in name}
    if not torch.cuda.is_available():
        raise Skipped("The step ran, but varlen_attn needs a GPU.")
    assert set(attention) == {"_varlen_attn", "_varlen_attn_backward"}, f"These ran: {attention}"
    return ", ".join(f"{name} ran {count} times" for name, count in attention.items())


def nccl(bench: Bench) -> str:
    """Spanloom's collectives on an NCCL group of one rank, with its gloo group for values on the host."""
    with _one_rank_group(bench) as mesh:
        sent = torch.arange(24.0, device=mesh.device).view(3, 2, 4).bfloat16()
        received = ContextGroup(1, mesh.cp_group, CollectiveLog()).all_to_all(sent, [3], [3])
        sums = sent.double()
        dist.all_reduce(sums, group=mesh.loss_group, async_op=True).wait()
        assert torch.equal(received, sent) and torch.equal(sums, sent.double()) and mesh.all_reduce_max(7) == 7
        return f"all_to_all and all_reduce ran over {dist.get_backend()}."


def fsdp(bench: Bench) -> str:
    """FSDP2 on a mesh of one rank gives the unsharded gradient."""
    with _one_rank_group(bench) as mesh:
        plain = _gradient(bench, mesh)
        # Spanloom itself shards only over two ranks or more.
        with mock.patch("app.parallel.parallelize.Replicated", lambda model, _: Sharded(model, mesh, CollectiveLog())):
            sharded = _gradient(bench, mesh)
    gap = float((sharded - plain).norm() / plain.norm())
    assert gap < 0.05, f"The gradients differ by {gap:.1e}."
    return f"The gradients agree to {gap:.0e}."


def _device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@contextmanager
def _one_rank_group(bench: Bench) -> Iterator[Mesh]:
    """NCCL allows one rank on each GPU."""
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, f"file://{bench.folder}/rendezvous", rank=0, world_size=1)
        yield Mesh.over_world(_device(), Topology())
        dist.destroy_process_group()


def _gradient(bench: Bench, mesh: Mesh) -> Tensor:
    """Of a step on agent trajectories, whose samples share prefixes."""
    workload = bench.sized(GPU_WORKLOADS["agent"])
    dataset = DatasetConfig(
        path=str(bench.records(workload, steps=1)), max_length=workload.max_length, cache_dir=str(bench.folder)
    )
    train = TrainConfig(precision=Precision.bf16)
    job = prepare_job(resolve(Config(model=ModelConfig(bench.model("small")), dataset=dataset, train=train)))
    engine = build_engine(job.config, mesh, job.data.pad_id, job.tokens)
    [work] = engine.prefetched(epoch_steps(job.data.inspected, job.config.batches, epoch=1))
    engine.backward(work)
    return torch.cat([gathered(parameter.grad).flatten() for parameter in engine.loss_model.parameters()])
