"""What each release stored, opened by today's code. record.py made the files; they are never made again."""

import json
import runpy
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from app import api
from app.cli.composition import to_config
from app.report.findings import Findings
from app.report.run import write_report
from tests.helpers import exported, in_this_process, read_lines, run, train, train_config
from tests.releases.step_order import step_order, write_long_corpus

FOLDER = Path(__file__).parent
RECORDED = {release: json.loads((FOLDER / release / "release.json").read_text()) for release in ("8c043fc", "fe31763")}
RUNS = [(release, name) for release, recorded in RECORDED.items() for name in recorded["commands"]]
ONE_RANK = {"parallel": {"dp": 1, "shard": False, "ep": 1}}
UPGRADE_STEPS = {"weighted": "dataset.columns.weight=weight"}  # as CHANGELOG.md gives them
# The runs that the quick suite starts from their commands and exports.
QUICK = ("stored", "stream", "dpo_lora", "continued")
QUICK_OR_LONG = [pytest.param(*run, marks=[] if run[1] in QUICK else pytest.mark.long) for run in RUNS]


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    """A copy becomes the working folder: the saved configs have relative paths, also to that release's plug-ins."""
    monkeypatch.chdir(shutil.copytree(FOLDER / request.param, tmp_path / "release"))
    return request.param


def of_release(release):
    return pytest.mark.parametrize("release", [release], indirect=True)


def assert_same_metrics(folder, release, name):
    found, expected = (read_lines(Path(place) / "metrics.jsonl") for place in (folder, FOLDER / release / name))
    for line, released in zip(found, expected, strict=True):
        kept = {key: value for key, value in released.items() if key not in ("seconds", "computed_tokens")}
        assert {key: line[key] for key in kept} == pytest.approx(kept, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(("release", "name"), RUNS, indirect=["release"])
@pytest.mark.quick_every(5)
def test_a_checkpoint_resumes_from_its_saved_config(release, name, capsys):
    train_config(to_config(OmegaConf.merge(OmegaConf.load(f"{name}/config.yaml"), ONE_RANK, {"output_dir": name})))
    said = capsys.readouterr()
    assert "Resuming after step 3" in said.out and "checkpoint" not in said.err
    assert_same_metrics(name, release, name)
    assert Path(name, "best_model").exists() == (name in ("stored", "keep_best"))


@pytest.mark.parametrize(
    ("release", "name"),
    [("8c043fc", "stored"), pytest.param("fe31763", "ep", marks=pytest.mark.long)],
    indirect=["release"],
)
@pytest.mark.long
def test_the_command_resumes_a_sharded_checkpoint_in_its_own_layout(release, name):
    said = run("train", f"--config-path={Path(name).absolute()}", f"output_dir={name}", cwd=".").stdout
    assert "Resuming after step 3" in said and "dp 2" in said
    assert_same_metrics(name, release, name)


@pytest.mark.parametrize(("release", "name"), QUICK_OR_LONG, indirect=["release"])
@pytest.mark.quick_every(3)
def test_a_command_takes_the_same_steps_at_todays_defaults(release, name):
    one_rank = "parallel.dp=1 parallel.shard=false parallel.ep=1"
    train("out", RECORDED[release]["commands"][name], one_rank, UPGRADE_STEPS.get(name, ""))
    assert_same_metrics("out", release, name)


@of_release("fe31763")
@pytest.mark.long
def test_a_run_on_a_bare_weight_column_resumes_again_and_again_by_a_command_that_a_new_run_refuses(release):
    command = RECORDED[release]["commands"]["weighted"], "parallel.dp=1 parallel.shard=false parallel.ep=1"
    with pytest.raises(api.UserError, match="dataset.columns.weight=weight"):
        train("out", *command)
    train("weighted", *command)
    assert_same_metrics("weighted", release, "weighted")
    train("weighted", *command, "train.max_steps=7")
    assert read_lines("weighted/metrics.jsonl")[-1]["step"] == 7


@of_release("fe31763")
@pytest.mark.long
def test_a_run_that_got_dpos_beta_in_place_of_its_plug_ins_own_default_resumes_with_it(release, capsys):
    """The checkpoint's beta is 2, and the plug-in's file now has another default."""
    source = Path("examples/simpo.py")
    source.write_text(source.read_text().replace("beta: float, gamma: float", "beta: float = 7.0, gamma: float = 0.5"))
    saved = OmegaConf.merge(OmegaConf.load("simpo/config.yaml"), ONE_RANK, {"output_dir": "simpo"})
    saved.objective = {"_target_": saved.objective._target_}
    train_config(to_config(saved))
    assert_same_metrics("simpo", release, "simpo")
    train_config(to_config(OmegaConf.merge(saved, {"train": {"max_steps": 9}})))
    assert OmegaConf.load("simpo/config.yaml").objective.options.beta == 2 and "Changed" not in capsys.readouterr().err


@of_release("8c043fc")
@pytest.mark.parametrize("name", RECORDED["8c043fc"]["orders"])
def test_the_order_of_steps_is_the_releases(release, name):
    """A checkpoint's place in the data is only an index, so another order would repeat or skip records."""
    recorded = RECORDED[release]["orders"][name]
    if name == "windows":
        write_long_corpus("long.bin")
    assert step_order(recorded["overrides"], len(recorded["steps"])) == recorded["steps"]


@of_release("fe31763")
@pytest.mark.long
def test_a_sweep_finds_its_jobs_by_their_job_files_and_resumes_them(release, monkeypatch, capsys):
    """The values come in the other order, so that only the files can tell which folder is whose."""
    command = RECORDED[release]["sweep"].replace("1e-2,1e-3", "1e-3,1e-2")
    monkeypatch.setattr(sys, "argv", ["train", *command.split()])
    with in_this_process():
        runpy.run_module("app.train", run_name="__main__")
    assert capsys.readouterr().out.count("Resuming after step 3") == 2 and not Path("sweep/2").exists()
    for job in ("sweep/0", "sweep/1"):
        assert_same_metrics(job, release, job)


@of_release("fe31763")
def test_findings_open_whole_and_reach_the_report(release):
    saved, findings = json.loads(Path("keep_best/findings.json").read_text()), Findings.read(Path("keep_best"))
    for example in saved["worst"] + saved["wrong"]:
        example.update(rejected=None, images=[], label=None, predicted=None)
    assert findings.worst and findings.wrong and {"version": 1, **asdict(findings)} == asdict(Findings()) | saved
    write_report(Path("keep_best"))
    assert findings.wrong[0].origin in Path("keep_best/report.html").read_text()


@pytest.mark.parametrize(("release", "name"), QUICK_OR_LONG, indirect=["release"])
@pytest.mark.parametrize("with_data", [True, False])
@pytest.mark.quick_every(4)
def test_a_checkpoint_is_exported_with_the_weights_that_it_resumes_with(release, name, with_data):
    saved = OmegaConf.merge(OmegaConf.load(f"{name}/config.yaml"), ONE_RANK, {"output_dir": "resumed"})
    shutil.copytree(name, "resumed")
    train_config(to_config(OmegaConf.merge(saved, {"train": {"max_steps": 3}})))
    for path in [] if with_data else [*Path().glob("*.jsonl"), *Path().glob("texts/*")]:
        path.unlink()
    assert api.export([f"export.run={name}", "output_dir=exported"]).step == 3
    torch.testing.assert_close(exported("exported"), exported("resumed/model"), rtol=0, atol=0)
    assert (
        Path("exported/generation_config.json").read_text() == Path("resumed/model/generation_config.json").read_text()
    )
