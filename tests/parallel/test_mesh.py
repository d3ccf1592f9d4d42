"""The process groups of four real ranks: two nodes, each of one CP group that shards the model."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from app.config.topology import Topology
from app.launch.launcher import launch
from app.model.weights.reading import fill
from app.parallel.mesh import Mesh
from app.parallel.replicated import Replicated
from app.training.rank import run_rank

TOPOLOGY = Topology(dp=2, cp=2, nodes=2, shards=2, timeout=77)


class Branches(nn.Module):
    bf16 = False

    def __init__(self):
        super().__init__()
        self.everywhere, self.on_rank_0, self.nowhere = (nn.Parameter(torch.ones(3)) for _ in range(3))


def replicated_gradients(mesh):
    model = Branches()
    replicated = Replicated(model, mesh)
    with replicated.computing():
        for last in (False, True):
            replicated.start_pass(last)
            (model.everywhere.sum() + (model.on_rank_0.sum() if mesh.is_main and not last else 0)).backward()
    replicated.finish_gradients()
    return {name: None if p.grad is None else p.grad.tolist() for name, p in model.named_parameters()}


def fills_any_placement(device_mesh):
    whole, found = torch.arange(15.0).view(3, 5), []
    for placements in ([Replicate(), Shard(0)], [Shard(1), Shard(0)], [Shard(0), Shard(0)]):
        target = distribute_tensor(torch.zeros(3, 5), device_mesh, placements)
        fill({"weight": target}, [("weight", whole)])
        found.append(torch.equal(target.full_tensor(), whole))
    return all(found)


def on_each_rank(folder):
    mesh = Mesh.join(TOPOLOGY)
    groups_before = dist.get_pg_count()
    Mesh.over_world(mesh.device, Topology(dp=4))
    groups_without_cp = dist.get_pg_count() - groups_before
    fsdp = mesh.new_fsdp_mesh()
    groups = {"cp": mesh.cp_group, "loss": mesh.loss_group, "host": mesh.host_group}
    groups |= {name: fsdp.get_group(name) for name in ("replicate", "shard")}
    found = {
        "coordinates": (mesh.rank, mesh.dp_rank, mesh.cp_rank),
        "members": {name: dist.get_process_group_ranks(group) for name, group in groups.items()},
        "timeouts": {group._get_backend(mesh.device).options._timeout for group in groups.values()},
        "gradients": replicated_gradients(mesh),
        "groups without CP": groups_without_cp,
        "filled": fills_any_placement(fsdp),
    }
    found["alone"] = mesh.meets_others(seconds=0.2) if mesh.is_main else time.sleep(2)
    torch.save(found, folder / str(dist.get_rank()))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, TOPOLOGY, module=__name__)
    return [torch.load(folder / str(rank), weights_only=False) for rank in range(4)]


@pytest.mark.long
def test_each_rank_has_its_coordinates_and_its_groups(ranks):
    assert [rank["coordinates"] for rank in ranks] == [(0, 0, 0), (1, 0, 1), (2, 1, 0), (3, 1, 1)]
    everyone = [0, 1, 2, 3]
    assert ranks[3]["members"] == {
        "cp": [2, 3],
        "shard": [2, 3],
        "replicate": [1, 3],
        "loss": everyone,
        "host": everyone,
    }


def test_data_parallel_ranks_make_two_groups_however_many_they_are(ranks):
    assert [rank["groups without CP"] for rank in ranks] == [2] * 4


def test_a_rank_can_tell_that_the_others_do_not_come(ranks):
    assert ranks[0]["alone"] is False


def test_every_process_group_has_the_configured_timeout(ranks):
    assert [rank["timeouts"] for rank in ranks] == [{timedelta(seconds=77)}] * 4


def test_a_parameter_has_a_gradient_on_every_rank_or_on_none(ranks):
    expected = {"everywhere": [8.0] * 3, "on_rank_0": [1.0] * 3, "nowhere": None}
    assert [rank["gradients"] for rank in ranks] == [expected] * 4


def test_weights_are_placed_by_their_dtensor_placements(ranks):
    assert all(rank["filled"] for rank in ranks)


if __name__ == "__main__":
    run_rank(on_each_rank)
