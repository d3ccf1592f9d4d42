"""An objective's settings, fields and frozen models, through whole runs. tests/training/cases.py has the gradients."""

import json
import re
import shutil

import pytest
from omegaconf import OmegaConf

from app import api
from app.launch.job import prepare_job
from app.messages import UserError
from app.model import description
from app.objectives import build_objective
from tests.helpers import (
    ROOT,
    chat,
    configure,
    evaluate,
    metrics,
    read_lines,
    resolved,
    save_tiny,
    tiny_tokenizer,
    train,
    write_lines,
)

PLUGINS = ROOT / "tests/objectives/plugins.py"
REWARDED = f"dataset=chat objective._target_={ROOT}/examples/reward_weighted.py:RewardWeighted train.show_answers=0"
OWN = """
import os
from app.objectives.bidirectional import PrefixLm

class Counted(PrefixLm):
    def __init__(self, log):
        with open(log, "a") as file:
            print(os.getpid(), file=file)

class OwnDefaults(PrefixLm):
    def __init__(self, label_smoothing, beta=0, span_share="any"): ...
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return f"objective._target_={tmp_path}/own.py"


def rewarded(path, rewards):
    return write_lines(
        path, [chat(f"Q{at}", "Zw" * (at + 1)) | {"reward": reward} for at, reward in enumerate(rewards)]
    )


@pytest.mark.long
def test_each_process_builds_the_objective_once(tmp_path, qwen, own):
    settings = f"model.name_or_path={qwen} train.max_steps=1 dataset.max_records=4 dataset.eval_split=train[:2]"
    train(tmp_path / "out", settings, f"{own}:Counted objective.log={tmp_path}/log parallel.cp=2")
    processes = (tmp_path / "log").read_text().split()
    assert len(processes) == len(set(processes)) == 3


@pytest.mark.parametrize(("overrides", "models"), [("", 1), ("lora.rank=2", 2)])
def test_the_launcher_builds_the_base_once_and_any_other_shape_once(tmp_path, qwen, monkeypatch, overrides, models):
    built, build = [], description.empty_model
    monkeypatch.setattr(description, "empty_model", lambda *arguments: built.append(1) or build(*arguments))
    monkeypatch.setattr("app.launch.run.launch", lambda *_, **__: 0)
    api.train([f"model.name_or_path={qwen}", f"output_dir={tmp_path}", "dataset.max_records=4", *overrides.split()])
    assert len(built) == models


def test_a_plug_ins_own_defaults_and_checks_win_over_the_built_in_ones(own):
    found = build_objective(configure(f"{own}:OwnDefaults").objective).built_from.options
    assert found == {"label_smoothing": 0.0, "beta": 0, "span_share": "any"}
    assert (
        build_objective(configure(f"{own}:OwnDefaults", "objective.beta=-1").objective).built_from.options["beta"] == -1
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective.beta=0.5", "objective.beta does not apply to sft. Add objective=dpo"),
        ("objective=dpo objective.beat=0.5", "no key objective.beat. Did you mean objective.beta"),
        ("objective=dpo objective.beta=0", "objective.beta is 0. Set it to a positive number"),
        ("objective=dpo objective.beta=high", "objective.beta is 'high'"),
        ("objective=semi_causal objective.span_length=2.5", "whole number"),
        ("dataset=text dataset.path=x objective=prefix_lm", "Add objective=semi_causal"),
        ("objective=dpo", "Add dataset=preference"),
        ("dataset=preference dataset.path=d.jsonl", "Add objective=dpo"),
    ],
)
def test_a_wrong_setting_is_refused_before_the_model_is_looked_for(overrides, message):
    with pytest.raises(UserError, match=message):
        prepare_job(resolved("model.name_or_path=absent", *overrides.split()))


def test_config_yaml_has_a_built_in_objectives_settings_beside_its_name(tmp_path, qwen):
    settings = "objective=semi_causal objective.span_length=5 train.max_steps=1 dataset.eval_split=null"
    train(tmp_path, f"model.name_or_path={qwen} dataset.max_records=2 train.show_answers=0", settings)
    saved = OmegaConf.load(tmp_path / "config.yaml").objective
    assert (saved.span_length, saved.span_share, saved.options) == (5, 0.25, {}) and "beta" not in saved


@pytest.mark.parametrize("streaming", [False, True])
def test_a_column_reaches_the_preview_whatever_its_spelling(tmp_path, qwen, capsys, streaming):
    path = rewarded(tmp_path / "d.jsonl", [1, "-0.5", True, " 2e0 "])
    settings = f"model.name_or_path={qwen} dataset.path={path} dataset.streaming={streaming} {REWARDED}"
    api.preview([*settings.split(), f"preview.dump={tmp_path}/dump"])
    assert [line["fields"] for line in read_lines(tmp_path / "dump")] == [{"reward": r} for r in (1, -0.5, 1, 2)]
    said = capsys.readouterr()
    assert "reward -0.5" in said.out and "reward" not in said.err


@pytest.mark.parametrize(
    ("reward", "message"),
    [(None, "has no `reward`"), ("good", "should be a number, and is 'good'"), ([1], "a list"), (float("nan"), "nan")],
)
def test_a_record_without_a_usable_value_is_named(tmp_path, qwen, reward, message):
    path = rewarded(tmp_path / "d.jsonl", [1, reward])
    with pytest.raises(UserError, match=f"d.jsonl:2.*{message}"):
        api.prepare(f"model.name_or_path={qwen} dataset.path={path} {REWARDED}".split())


@pytest.mark.long
def test_a_run_on_a_column_is_evaluated_alike_and_does_not_resume_on_other_values(tmp_path, qwen):
    path = rewarded(tmp_path / "d.jsonl", [1, 0, 3])
    data = f"dataset.path={path} dataset.split=train dataset.eval_split=train {REWARDED}"
    train(out := tmp_path / "out", f"model.name_or_path={qwen} optimizer.lr=1e-2", data)
    scored = evaluate(tmp_path / "scored", f"export.run={out}", data)
    assert scored.eval_loss == pytest.approx(metrics(out)[1][-1]["eval_loss"])
    digests = [json.loads(next(out.glob("checkpoints/*/checkpoint.json")).read_text())["run"]["identity"]["tokens"]]
    digests.append(prepare_job(resolved(f"model.name_or_path={qwen}", *data.split())).data.train.digest)
    rewarded(path, [1, 0, 2])
    assert (
        digests[0] == digests[1] != prepare_job(resolved(f"model.name_or_path={qwen}", *data.split())).data.train.digest
    )
    with pytest.raises(UserError, match="belongs to another run"):
        train(out, f"model.name_or_path={qwen} optimizer.lr=1e-2 train.epochs=2", data)


@pytest.mark.long
def test_a_frozen_model_is_planned_for_and_is_part_of_the_run(tmp_path, qwen, capsys):
    teacher = save_tiny(tmp_path / "teacher", "llama", hidden_size=1536)
    settings = f"""model.name_or_path={qwen} dataset=chat dataset.path={rewarded(tmp_path / "d.jsonl", [1, 2])}
        objective._target_={PLUGINS}:Distilled objective.teacher={teacher} train.show_answers=0"""
    api.train([*settings.split(), "train.dry_run=true"])
    [planned] = re.findall(r"([\d.]+) MiB  the objective's frozen models", capsys.readouterr().out)
    assert float(planned) == pytest.approx((teacher / "model.safetensors").stat().st_size / 2**20, abs=0.1)

    train(tmp_path / "out", settings)
    shutil.copy(
        save_tiny(tmp_path / "other", "llama", hidden_size=1536, initializer_range=1.0) / "model.safetensors", teacher
    )
    with pytest.raises(UserError, match="the weights of the objective's frozen models"):
        train(tmp_path / "out", settings, "train.epochs=2")
    tiny_tokenizer(metaspace=True).save_pretrained(teacher)
    with pytest.raises(UserError, match="The objective's teacher.*another vocabulary"):
        train(tmp_path / "new", settings)


def test_a_group_of_another_size_is_a_bad_record(tmp_path, qwen):
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "Q", "answers": ["a", "b"], "reward": 1}])
    own_code = f"dataset._target_={PLUGINS}:read_answers objective._target_={PLUGINS}:BestOfThree"
    with pytest.raises(UserError, match="d.jsonl:1.*has 2 answers, and the objective takes 3"):
        api.prepare(f"model.name_or_path={qwen} dataset=preference dataset.path={path} {own_code}".split())
