import os
import time

import pytest

from benchmarks.gpu import engine
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.runner import run_cases


def rehearsal(folder):
    return Bench(folder, rehearsal=True, steps=1, peak_flops=1.0, trl=False, overrides=())


def raises(bench):
    raise ValueError("a wrong result")


def crashes(bench):
    print("last words", flush=True)
    os._exit(3)


def hangs(bench):
    time.sleep(600)


@pytest.mark.long
def test_a_failed_case_is_reported_and_the_rest_go_on(tmp_path, capsys):
    cases = {"raises": raises, "crashes": crashes, "fsdp": engine.fsdp}
    assert run_cases(cases, rehearsal(tmp_path), limit=600) == ["raises", "crashes"]
    said = capsys.readouterr().out
    for text in ("a wrong result", "last words", "status 3", "fsdp: passed"):
        assert text in said


def test_a_case_is_ended_at_the_limit(tmp_path, capsys):
    assert run_cases({"hangs": hangs}, rehearsal(tmp_path), limit=0.5) == ["hangs"]
    assert "ended after 0.5 s" in capsys.readouterr().out
