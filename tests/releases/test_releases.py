"""What release 8c043fc stored, opened by today's code. record.py made the files; they are never made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from app import api
from app.cli.composition import to_config
from tests.helpers import exported, read_lines, run, train, train_config
from tests.releases.step_order import step_order, write_long_corpus

RELEASE = Path(__file__).parent / "8c043fc"
RECORDED = json.loads((RELEASE / "release.json").read_text())
ONE_RANK = {"parallel": {"dp": 1, "shard": False}}


@pytest.fixture(autouse=True)
def release(tmp_path, monkeypatch):
    """A copy, as the working folder: the saved configs have relative paths."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def assert_same_metrics(folder, name):
    found, expected = (read_lines(Path(place) / "metrics.jsonl") for place in (folder, RELEASE / name))
    for line, released in zip(found, expected, strict=True):
        kept = {key: value for key, value in released.items() if key not in ("seconds", "computed_tokens")}
        assert {key: line[key] for key in kept} == pytest.approx(kept, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", RECORDED["commands"])
def test_a_checkpoint_resumes_from_its_saved_config(name, capsys):
    train_config(to_config(OmegaConf.merge(OmegaConf.load(f"{name}/config.yaml"), ONE_RANK, {"output_dir": name})))
    said = capsys.readouterr()
    assert "Resuming after step 3" in said.out and "checkpoint" not in said.err
    assert_same_metrics(name, name)


def test_the_command_resumes_a_sharded_checkpoint_in_its_own_layout():
    said = run("train", f"--config-path={Path('stored').absolute()}", "output_dir=stored", cwd=".").stdout
    assert "Resuming after step 3" in said and "dp 2" in said
    assert_same_metrics("stored", "stored")


@pytest.mark.parametrize("name", RECORDED["commands"])
def test_a_command_takes_the_same_steps_at_todays_defaults(name):
    train("out", RECORDED["commands"][name], "parallel.dp=1 parallel.shard=false")
    assert_same_metrics("out", name)


@pytest.mark.parametrize("name", RECORDED["orders"])
def test_the_order_of_steps_is_the_releases(name):
    """A checkpoint's place in the data is only an index, so another order would repeat or skip records."""
    recorded = RECORDED["orders"][name]
    if name == "windows":
        write_long_corpus("long.bin")
    assert step_order(recorded["overrides"], len(recorded["steps"])) == recorded["steps"]


@pytest.mark.parametrize("name", RECORDED["commands"])
@pytest.mark.parametrize("with_data", [True, False])
def test_a_checkpoint_is_exported_with_the_weights_that_it_resumes_with(name, with_data):
    saved = OmegaConf.merge(OmegaConf.load(f"{name}/config.yaml"), ONE_RANK, {"output_dir": "resumed"})
    shutil.copytree(name, "resumed")
    train_config(to_config(OmegaConf.merge(saved, {"train": {"max_steps": 3}})))
    for path in [] if with_data else [*Path().glob("*.jsonl"), *Path("texts").iterdir()]:
        path.unlink()
    assert api.export([f"export.run={name}", "output_dir=exported"]).step == 3
    torch.testing.assert_close(exported("exported"), exported("resumed/model"), rtol=0, atol=0)
    assert (
        Path("exported/generation_config.json").read_text() == Path("resumed/model/generation_config.json").read_text()
    )
