import functools
import os
import subprocess
import sys
import time

import pytest

from benchmarks.gpu.bench import Bench, Report
from benchmarks.gpu.runner import Limits, run_cases
from tests.helpers import environment, read_lines


def run(folder, cases, case_seconds=600, total_seconds=600):
    bench = Bench(folder, folder / "results.jsonl", rehearsal=True, steps=1, peak_flops=1.0, trl=False, overrides=())
    outcomes = run_cases(cases, bench, Limits(4, case_seconds, total_seconds))
    results = {line["case"]: line for line in read_lines(bench.results)}
    assert outcomes == {name: results[name]["outcome"] for name in cases}
    return results


def raises(bench):
    raise ValueError("a wrong result")


def crashes(bench):
    print("last words", flush=True)
    os._exit(3)


def hangs(bench):
    time.sleep(600)


def meets(own, other, bench):
    """It can end only while the other is running."""
    (bench.models / own).touch()
    while not (bench.models / other).exists():
        time.sleep(0.05)
    return Report("They met.", {"end": time.time()})


def takes_the_card(bench):
    bench.wait_for_card()
    start = time.time()
    time.sleep(0.5)
    return Report("It had the card.", {"start": start, "end": time.time()})


@pytest.mark.long
def test_checks_run_side_by_side_timed_cases_alone_and_a_failure_stops_no_other(tmp_path):
    cases = {"first": takes_the_card, "second": takes_the_card, "raises": raises, "crashes": crashes}
    cases |= {own: functools.partial(meets, own, other) for own, other in ("ab", "ba")}
    results = run(tmp_path, cases)
    assert "a wrong result" in results["raises"]["text"] and results["crashes"]["text"].startswith("last words")
    assert [name for name in cases if results[name]["outcome"] != "passed"] == ["raises", "crashes"]
    a, b, first, second = (results[name]["figures"] for name in ("a", "b", "first", "second"))
    assert max(a["end"], b["end"]) < first["start"] and first["end"] < second["start"]


def test_a_case_is_ended_at_its_limit_and_all_are_at_the_whole_checks(tmp_path):
    assert "ended after 0.5 s" in run(tmp_path, {"hangs": hangs}, case_seconds=0.5)["hangs"]["text"]
    results = run(tmp_path, {f"case {number}": hangs for number in range(5)}, total_seconds=0.5)
    assert {results[f"case {number}"]["outcome"] for number in range(5)} == {"CUT SHORT"}
    assert results["hangs"]["outcome"] == "FAILED", "an earlier result stays in the file"


@pytest.mark.long
def test_a_rehearsal_reports_each_figure_beside_the_baselines(tmp_path):
    only = ["--only", "fsdp", "lora-8b", "lora-8b-baseline", "--results", "results.jsonl"]
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--plain", "--steps=1", "--jobs=2", *only]
    result = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    results = {line["case"]: line for line in read_lines(tmp_path / "results.jsonl")}
    ours, theirs = results["lora-8b"]["figures"], results["lora-8b-baseline"]["figures"]
    assert theirs["ratio"] == ours["tokens_per_second"] / theirs["tokens_per_second"]
    assert ours["mfu"] > 0 and len(ours["kernels"]) == 8 and ours["routes"]["adapter"] in ("fused", "stock")
