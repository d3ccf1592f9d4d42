"""Cases that take one step in this process, to see what a command cannot show on one GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from app.batching.sampler import epoch_steps
from app.config import Config, DatasetConfig, ModelConfig, Precision, RoutesConfig, TrainConfig
from app.config.resolved import resolve
from app.config.topology import Topology
from app.launch.job import prepare_job
from app.model.weights.reading import gathered
from app.parallel.collectives import CollectiveLog, ContextGroup
from app.parallel.fsdp import Sharded
from app.parallel.mesh import Mesh
from app.training.build import build_engine
from benchmarks.gpu.bench import Bench
from benchmarks.workloads import GPU_WORKLOADS


def nccl(bench: Bench) -> str:
    """Spanloom's collectives on an NCCL group of one rank, with its gloo group for values on the host."""
    with _one_rank_group(bench) as mesh:
        sent = torch.arange(24.0, device=mesh.device).view(3, 2, 4).bfloat16()
        received = ContextGroup(1, mesh.loss_group, CollectiveLog()).all_to_all(sent, [3], [3])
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


@contextmanager
def _one_rank_group(bench: Bench) -> Iterator[Mesh]:
    """NCCL allows one rank on each GPU."""
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, f"file://{bench.folder}/rendezvous", rank=0, world_size=1)
        yield Mesh.over_world(bench.device, Topology())
        dist.destroy_process_group()


def _gradient(bench: Bench, mesh: Mesh) -> Tensor:
    """Of a step on agent trajectories, whose samples share prefixes."""
    workload = bench.sized(GPU_WORKLOADS["agent"])
    dataset = DatasetConfig(
        path=str(bench.records(workload, steps=1)), max_length=workload.max_length, cache_dir=str(bench.folder)
    )
    train = TrainConfig(precision=Precision.bf16)
    routes = RoutesConfig(linear="stock")  # as under FSDP, which sums the gradients itself
    job = prepare_job(
        resolve(Config(model=ModelConfig(bench.model("small")), dataset=dataset, train=train, routes=routes))
    )
    engine = build_engine(job, mesh, job.data.pad_id)
    [work] = engine.prefetched(epoch_steps(job.data.inspected, job.config.batches, epoch=1))
    engine.backward(work)
    return torch.cat([gathered(parameter.grad).flatten() for parameter in engine.loss_model.parameters()])
