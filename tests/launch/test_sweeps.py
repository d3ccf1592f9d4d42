"""Several sweeps in one folder, through Hydra's own loop. The ranks are this process."""

import json
import re
import runpy
import shutil
import sys

import pytest
import yaml

from app.checkpoint.manifest import MANIFEST, RUN_MANIFEST
from app.cli import command
from app.launch.sweep_jobs import JOB_FILE
from app.training import loop
from tests.helpers import ORDERS, in_this_process, metrics, read_lines, save_tiny, write_lines


@pytest.fixture
def sweep(tmp_path, qwen, monkeypatch, capsys):
    """Returns the table's rows as (evaluation loss, overrides, folder)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("app.report.charts._chart", lambda *_: "")  # drawing takes most of a tiny job's time
    small = f"""model.name_or_path={qwen} dataset=chat dataset.path={ORDERS} dataset.split='train[:4]' output_dir=out
        dataset.eval_split='train[-2:]' train.batch_size=2 train.show_answers=0 train.max_steps=1 --multirun"""

    def run(overrides):
        given = {word.partition("=")[0]: word for word in [*small.split(), *overrides.split()]}
        monkeypatch.setattr(sys, "argv", ["train", *given.values()])
        with in_this_process():
            runpy.run_module("app.train", run_name="__main__")
        run.said, run.warned = capsys.readouterr()
        return {
            own: (float(loss), folder)
            for loss, own, folder in re.findall(r"^\d +([\d.]+) +[\d.]+ +(.*?) +(\S+)$", run.said, re.M)
        }

    return run


def rates(folder):
    return {
        path.parent.name: yaml.safe_load(path.read_text())["optimizer"]["lr"] for path in folder.glob("*/config.yaml")
    }


@pytest.mark.long
def test_a_job_is_matched_by_its_settings(tmp_path, sweep, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    first, out = sweep("optimizer.lr=1e-2,1e-3"), tmp_path / "out"
    ids = {json.loads(path.read_text())["run"]["id"] for path in out.glob(f"*/checkpoints/*/{MANIFEST}")}
    assert len(ids) == 2 and all(name.startswith("given-") for name in ids)

    shutil.rmtree(out / "0" / "model")  # so that it could be resumed
    # The first release left its folders without a job file, and with its own default length limit.
    (out / "1" / JOB_FILE).unlink()
    saved = out / "1" / "config.yaml"
    saved.write_text(re.sub(r"(?m)^  max_length: \d+", "  max_length: 2048", saved.read_text()))
    second = sweep("optimizer.lr=1e-6,1e-3,1e-2 checkpoint.keep=3")
    assert rates(out) == {"0": 1e-2, "1": 1e-3, "2": 1e-6}
    assert second.items() > first.items() and second["optimizer.lr=1e-06"][1] == "out/2"
    assert sweep.said.count("finished already") == sweep.said.count("Resuming") == 1

    sweep("optimizer.lr=1e-3,1e-2 train.max_steps=2")  # longer: they go on
    assert [len(metrics(out / job)[0]) for job in "012"] == [2, 2, 1]
    table = sweep("optimizer.lr=1e-6 train.max_steps=2,1")  # but not where the length is what is compared
    assert {own: folder for own, (_, folder) in table.items()} == {
        "train.max_steps=2": "out/3",
        "train.max_steps=1": "out/2",
    }


@pytest.mark.long
@pytest.mark.parametrize("every", ["1", "null"])
def test_a_finished_job_is_trained_again_once_its_data_or_base_has_changed(tmp_path, sweep, every):
    rows = read_lines(ORDERS)[:9]
    data = write_lines(tmp_path / "d.jsonl", rows[:6])
    base = save_tiny(tmp_path / "base")

    def folder():
        [(loss, name)] = sweep(f"model.name_or_path={base} dataset.path={data} checkpoint.every={every}").values()
        assert loss == pytest.approx(metrics(tmp_path / name)[1][-1]["eval_loss"], abs=1e-4)
        assert f"\n{name[-1]}  " in sweep.said, "a job has its folder's number"
        return name

    assert folder() == folder() == "out/0"
    write_lines(data, [*rows[:5], rows[6]])
    assert folder() == "out/1" and "differs in the held-out data" in sweep.warned
    write_lines(data, [rows[7], *rows[1:6]])
    assert folder() == "out/2"
    write_lines(data, rows[:6])
    assert folder() == "out/0" and "finished already" in sweep.said
    save_tiny(base, initializer_range=0.2)
    assert folder() == "out/3" and "the model's weights" in sweep.warned
    (tmp_path / "out/3" / RUN_MANIFEST).unlink()  # as an earlier release left its folders
    assert folder() == ("out/4" if every == "null" else "out/3")


@pytest.mark.long
def test_with_keep_best_a_sweep_ranks_and_returns_the_best_value(tmp_path, sweep, monkeypatch):
    """At the higher rate, the held-out loss first falls further and then rises higher."""
    losses = {0.001: [5, 4, 3], 0.01: [5, 2, 6]}
    measure, run, returned = loop.evaluate, command.run, []

    def evaluate(evaluators):
        found = measure(evaluators)
        found.metrics["eval_loss"] = next(scripted)
        return found

    scripted = iter([*losses[0.001], *losses[0.01]])
    monkeypatch.setattr(loop, "evaluate", evaluate)
    monkeypatch.setattr(command, "run", lambda job, *more: run(lambda config: returned.append(job(config)), *more))
    for _ in range(2):  # the second time, both jobs are finished already
        sweep("optimizer.lr=1e-3,1e-2 train.max_steps=2 train.eval_every=1 checkpoint.keep_best=true")
        assert re.search(r"\n1 +2.0000 +1 +6.0000 .* out/1\n0 +3.0000 +2 +3.0000 .* out/0\n", sweep.said)
    assert returned == [3, 2, 3, 2]
    page = max(tmp_path.glob("multirun/*/*/sweep.html")).read_text()
    assert re.findall(r"<td[^>]*>([^<]*)", page)[:4] == ["1", "2.0000", "1", "6.0000"]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("out/${oc.env:PROJECT}", ["p/0", "p/1"]),
        ("out/${train.seed}", ["0/0", "0/1"]),
        ("out/lr${optimizer.lr}", ["lr0.001", "lr0.01"]),
        ("out/${oc.select:train.seed}s${hydra:job.num}", ["0s0", "0s1"]),
    ],
)
@pytest.mark.long
def test_an_interpolated_folder_is_divided_only_if_the_jobs_would_share_it(
    tmp_path, sweep, monkeypatch, written, expected
):
    monkeypatch.setenv("PROJECT", "p")
    sweep(f"optimizer.lr=1e-2,1e-3 output_dir='{written}'")
    assert sorted(str(path.parent.relative_to(tmp_path / "out")) for path in tmp_path.glob("out/**/model")) == expected


@pytest.mark.long
def test_jobs_that_name_one_folder_get_one_each(tmp_path, sweep):
    sweep("optimizer.lr=1e-2,1e-3 train.seed=0,1 output_dir='out/s${train.seed}' checkpoint.every=null")
    assert sorted(rates(tmp_path / "out")) == ["s0", "s0-2", "s1", "s1-2"]
