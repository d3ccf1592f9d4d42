"""A short run of benchmarks/drill.py."""

import random
import signal

import pytest

from benchmarks.drill import Drill
from tests.helpers import ROOT


@pytest.mark.long
def test_a_run_broken_in_each_way_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    drill = Drill(tmp_path, 30, ["parallel.dp=2", "parallel.shard=true"], random.Random(0))
    drill.kill("rank", during_save=True)
    drill.terminate(signal.SIGINT)
    drill.cut_checkpoint()
    drill.fill_disk()
    drill.finish()
    assert drill.counts.total() >= 4
