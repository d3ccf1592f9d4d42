"""Spanloom from outside: `app.api`, and the `spanloom` command in a project that has an `app` of its own."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir

from app import api
from tests.helpers import ORDERS, ROOT, environment, metrics, read_lines, write_lines


@pytest.mark.long
def test_train_can_be_called_twice_and_from_any_thread(tmp_path, monkeypatch, qwen):
    monkeypatch.chdir(tmp_path)
    settings = [f"model.name_or_path={qwen}", "train.max_steps=2", "train.show_answers=0"]
    first = api.train([*settings, "parallel.cp=2"])
    with ThreadPoolExecutor() as pool:
        second = pool.submit(api.train, [*settings, "lora.rank=2"]).result()
    assert first.output_dir != second.output_dir and first.output_dir.is_relative_to(tmp_path / "outputs")
    assert first.metrics == read_lines(first.output_dir / "metrics.jsonl")
    steps, evaluations = metrics(first.output_dir)
    assert (first.loss, first.eval_loss) == (steps[-1]["loss"], evaluations[-1]["eval_loss"])
    assert second.metrics[1]["loss"] == pytest.approx(steps[0]["loss"], rel=1e-5)
    assert (first.model_dir / "model.safetensors").exists() and first.adapter_dir is None
    assert (second.adapter_dir / "adapter_config.json").exists()
    with pytest.raises(api.UserError, match="holds a finished run"):
        api.train([*settings, f"output_dir={first.output_dir}"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer.learning_rate=1"], "optimizer.lr"),
        (["optimizer.lr=1,2"], "Ambiguous value"),
        (["--multirun"], "flag of the command line"),
        ("train.epochs=2", "list of strings"),
        (["train.epochs"], "train.epochs"),
    ],
)
@pytest.mark.no_shortcuts
def test_a_mistake_raises(overrides, message):
    with pytest.raises(api.UserError, match=message):
        api.train(overrides)


def test_preview_and_prepare_describe_the_data_inside_another_hydra_application(tmp_path, qwen):
    (tmp_path / "own.yaml").write_text("mine: 1")
    settings = [f"model.name_or_path={qwen}", "dataset.max_records=5"]
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        shown, prepared = api.preview([*settings, f"preview.dump={tmp_path}/dump"]), api.prepare(settings)
        assert compose("own").mine == 1
    assert shown == prepared and (shown.train.records, shown.held_out[""].records) == (5, 32)
    assert shown.train.tokens == sum(len(line["input_ids"]) for line in read_lines(tmp_path / "dump"))
    assert "dataset.max_records" in shown.train.warnings[0] and shown.train.store_dirs[0].is_dir()


def spanloom(*arguments, cwd):
    """As installed, if it is. The project is on the path before Spanloom."""
    script = Path(sys.executable).with_name("spanloom")
    words = [script] if script.exists() else [sys.executable, "-m", "spanloom"]
    variables = environment(PYTHONPATH=f"{cwd}:{ROOT}")
    return subprocess.run([*words, *arguments], cwd=cwd, env=variables, capture_output=True, text=True, timeout=500)


@pytest.mark.long
def test_the_command_trains_from_a_project_with_its_own_app_package(tmp_path, qwen):
    """The data is streamed, so the ranks too must load the project's transform."""
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").write_text("raise SystemExit('the wrong app')")
    (tmp_path / "cleaning.py").write_text("def chat(row):\n    return {'messages': row['turns']}\n")
    write_lines(tmp_path / "d.jsonl", [{"turns": row["messages"]} for row in read_lines(ORDERS)[:8]])
    settings = f"""model.name_or_path={qwen} dataset=chat dataset.path=d.jsonl dataset.transform=cleaning:chat
        dataset.streaming=true parallel.dp=2 train.max_steps=1 train.show_answers=0 output_dir=out"""
    result = spanloom("train", *settings.split(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert metrics(tmp_path / "out")[0][0]["records"] == 8


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [("--help", 0, "preview"), ("", 1, "Usage"), ("trian", 1, "no command trian"), ("prepare -h", 0, "+recipe=NAME")],
)
def test_the_command_explains_itself(tmp_path, arguments, status, said):
    result = spanloom(*arguments.split(), cwd=tmp_path)
    assert result.returncode == status and said in result.stdout + result.stderr
