"""Several sweeps in one folder, through Hydra's own loop. The ranks are this process."""

import json
import re
import runpy
import shutil
import sys
from unittest import mock

import pytest
import yaml

from app.checkpoint.manifest import MANIFEST
from app.launch.sweep_jobs import JOB_FILE
from tests.helpers import ORDERS, in_this_process, metrics


@pytest.fixture
def sweep(tmp_path, qwen, monkeypatch, capsys):
    """Returns the table's rows as (evaluation loss, overrides, folder)."""
    monkeypatch.chdir(tmp_path)
    small = f"""model.name_or_path={qwen} dataset=chat dataset.path={ORDERS} dataset.split='train[:4]' output_dir=out
        dataset.eval_split='train[-2:]' train.batch_size=2 train.show_answers=0 train.max_steps=1 --multirun"""

    def run(overrides):
        given = {word.partition("=")[0]: word for word in [*small.split(), *overrides.split()]}
        monkeypatch.setattr(sys, "argv", ["train", *given.values()])
        with in_this_process(), mock.patch("app.report.charts._chart", return_value=""):
            runpy.run_module("app.train", run_name="__main__")
        run.said = capsys.readouterr().out
        return {
            own: (float(loss), folder)
            for loss, own, folder in re.findall(r"^\d +([\d.]+) +[\d.]+ +(.*?) +(\S+)$", run.said, re.M)
        }

    return run


def rates(folder):
    return {
        path.parent.name: yaml.safe_load(path.read_text())["optimizer"]["lr"] for path in folder.glob("*/config.yaml")
    }


def test_a_job_is_matched_by_its_settings(tmp_path, sweep, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    first, out = sweep("optimizer.lr=1e-2,1e-3"), tmp_path / "out"
    ids = {json.loads(path.read_text())["run"]["id"] for path in out.glob(f"*/checkpoints/*/{MANIFEST}")}
    assert len(ids) == 2 and all(name.startswith("given-") for name in ids)

    shutil.rmtree(out / "0" / "model")  # so that it could be resumed
    (out / "1" / JOB_FILE).unlink()  # as the first release left its folders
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


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("out/${oc.env:PROJECT}", ["p/0", "p/1"]),
        ("out/${train.seed}", ["0/0", "0/1"]),
        ("out/lr${optimizer.lr}", ["lr0.001", "lr0.01"]),
        ("out/${oc.select:train.seed}s${hydra:job.num}", ["0s0", "0s1"]),
    ],
)
def test_an_interpolated_folder_is_divided_only_if_the_jobs_would_share_it(
    tmp_path, sweep, monkeypatch, written, expected
):
    monkeypatch.setenv("PROJECT", "p")
    sweep(f"optimizer.lr=1e-2,1e-3 output_dir='{written}'")
    assert sorted(str(path.parent.relative_to(tmp_path / "out")) for path in tmp_path.glob("out/**/model")) == expected


def test_jobs_that_name_one_folder_get_one_each(tmp_path, sweep):
    sweep("optimizer.lr=1e-2,1e-3 train.seed=0,1 output_dir='out/s${train.seed}' checkpoint.every=null")
    assert sorted(rates(tmp_path / "out")) == ["s0", "s0-2", "s1", "s1-2"]
