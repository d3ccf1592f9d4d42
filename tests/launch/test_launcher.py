"""What a run on GPUs needs of the launcher, as far as a CPU can show it."""

import signal

import pytest
import torch

from app.launch.cluster import use_expandable_segments
from app.launch.launcher import _failure
from app.training.channel import FAILURE_FILE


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
