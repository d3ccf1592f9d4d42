"""What a run on GPUs needs of the launcher, as far as a CPU can show it."""

import signal
from unittest import mock

import pytest
import torch

from app.config.resolved import resolve
from app.config.topology import Hardware
from app.launch.cluster import use_expandable_segments
from app.launch.job import prepare_job
from app.launch.launcher import _failure
from app.messages import UserError
from app.planning.devices import find_hardware
from app.training.job import FAILURE_FILE
from tests.helpers import configure, resolved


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


@pytest.mark.parametrize(
    ("capability", "message"),
    [
        (RuntimeError("The NVIDIA driver on your system is too old (found version 12020)."), "driver is too old for"),
        (RuntimeError("CUDA unknown error"), "CUDA cannot start: CUDA unknown error"),
        ([(7, 0)], "Tesla V100 has compute capability 7.0.*only from 7.5"),
    ],
)
def test_a_gpu_that_torch_cannot_use_gets_its_true_cause(monkeypatch, capability, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", mock.Mock(side_effect=capability))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_100", "compute_120"])
    with pytest.raises(UserError, match=message):
        find_hardware(nodes=1)


def test_a_card_without_bf16_trains_in_fp32_and_refuses_bf16():
    card = Hardware(gpus=1, bf16=False)
    assert not resolve(configure(), card).model.bf16
    with pytest.raises(UserError, match="has no bf16. Add train.precision=fp32"):
        resolve(configure("train.precision=bf16"), card)


def test_nf4_under_fsdp_is_refused_where_torch_would_spoil_it(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0+cu130")
    settings = "model.name_or_path=absent lora.rank=4 model.quantize=nf4 parallel.dp=2 parallel.shard=true"
    with pytest.raises(UserError, match="Before torch 2.12.1"):
        prepare_job(resolved(*settings.split()))
