"""What a run on GPUs needs of the launcher and the process groups, as far as a CPU can show it."""

import signal
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import nn

from app.launch.cluster import use_expandable_segments
from app.launch.launcher import FAILURE_FILE, _failure, launch
from app.parallel.fsdp import device_mesh
from app.parallel.mesh import Mesh
from app.parallel.replicated import Replicated
from app.training.rank import run_rank


class Branches(nn.Module):
    bf16 = False

    def __init__(self):
        super().__init__()
        self.everywhere, self.on_rank_0, self.nowhere = (nn.Parameter(torch.ones(3)) for _ in range(3))


def on_each_rank(folder):
    mesh = Mesh.join(cp=2, seconds=77)
    groups = [mesh.cp_group, mesh.host_group, device_mesh(mesh, shards=2).get_group()]
    groups += device_mesh(replace(mesh, machines=2), shards=1).get_all_groups()
    timeouts = [group._get_backend(mesh.device).options._timeout for group in groups]

    model = Branches()
    replicated = Replicated(model, mesh)
    with replicated.computing():
        for last in (False, True):
            replicated.start_pass(last)
            (model.everywhere.sum() + (model.on_rank_0.sum() if mesh.is_main and not last else 0)).backward()
    replicated.finish_gradients()
    gradients = {name: None if p.grad is None else p.grad.tolist() for name, p in model.named_parameters()}
    torch.save((timeouts, gradients), folder / str(mesh.rank))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, 2, module=__name__)
    return [torch.load(path, weights_only=False) for path in Path(folder).iterdir()]


def test_every_process_group_has_the_configured_timeout(two_ranks):
    assert [timeouts for timeouts, _ in two_ranks] == [[timedelta(seconds=77)] * 5] * 2


def test_a_parameter_has_a_gradient_on_every_rank_or_on_none(two_ranks):
    expected = {"everywhere": [4.0] * 3, "on_rank_0": [1.0] * 3, "nowhere": None}
    assert [gradients for _, gradients in two_ranks] == [expected] * 2


def test_an_abort_on_gpus_names_the_timeout_unless_another_rank_gave_a_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    exit_codes = [-signal.SIGTERM, -signal.SIGABRT]
    assert "parallel.timeout" in str(_failure(tmp_path, exit_codes))
    (tmp_path / FAILURE_FILE).write_text("The disk is full.")
    assert str(_failure(tmp_path, exit_codes)) == "The disk is full."


@pytest.mark.parametrize("given", [{}, {"PYTORCH_ALLOC_CONF": "a:1"}, {"PYTORCH_CUDA_ALLOC_CONF": "a:1"}])
def test_expandable_segments_are_on_unless_the_user_configured_the_allocator(given):
    environment = dict(given)
    use_expandable_segments(environment)
    assert environment == (given or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


if __name__ == "__main__":
    run_rank(on_each_rank)
