"""A run is evaluated, exported and resumed from its own folder, as it ran."""

import json
import shutil

import pytest
import torch
from omegaconf import OmegaConf

from app import api
from app.messages import UserError
from tests.helpers import (
    ORDERS,
    chat,
    evaluate,
    exported,
    metrics,
    read_lines,
    save_tiny,
    tiny_tokenizer,
    train,
    write_lines,
)

pytestmark = pytest.mark.shortcuts
SHORT = "train.show_answers=0 train.batch_size=2 optimizer.lr=1e-2"
TRANSFORM = """
def to_chat(row):
    return {"messages": [{"role": "user", "content": row["q"]}, {"role": "assistant", "content": row["a"]}]}
"""


def scores(line):
    return {key: value for key, value in line.items() if key.startswith("eval_")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, qwen):
    """This run has a transform, metrics, template variables and a held-out slice, and exports in bf16."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "own.py").write_text(TRANSFORM)
    rows = write_lines(folder / "rows.jsonl", [{"q": f"Q{at}", "a": "Zw"} for at in range(6)])
    data = f"dataset.path={rows} dataset.transform={folder}/own.py:to_chat dataset.eval_split=train[:2]"
    own = "+dataset.template_kwargs.enable_thinking=false evaluation.metrics=[exact_match] export.dtype=bf16"
    train(folder / "run", f"model.name_or_path={qwen} train.epochs=5", data, own, SHORT)
    return folder / "run"


def test_evaluate_reproduces_the_runs_last_evaluation(tmp_path, finished):
    result = evaluate(tmp_path, f"export.run={finished}")
    assert scores(result.metrics) == pytest.approx(scores(metrics(finished)[1][-1])) and len(result.records) == 2
    assert result.metrics["eval_exact_match"] == 1


@pytest.mark.long
def test_overrides_change_only_what_they_name(tmp_path, finished):
    last = metrics(finished)[1][-1]
    plain = evaluate(tmp_path / "plain", f"export.run={finished} evaluation.metrics=[]").metrics
    assert plain["eval_loss"] == pytest.approx(last["eval_loss"]) and "eval_exact_match" not in plain
    assert len(evaluate(tmp_path / "slice", f"export.run={finished} dataset.eval_split=train[:3]").records) == 3
    other = write_lines(tmp_path / "other.jsonl", [{"q": f"J{at}", "a": "Zw"} for at in range(5)])
    for key in ("path", "eval_path"):
        result = evaluate(tmp_path / key, f"export.run={finished} dataset.{key}={other}")
        assert [line["origin"] for line in result.records] == [f"{other}:{at}" for at in range(1, 6)]
        assert "eval_exact_match" in result.metrics
        assert OmegaConf.load(tmp_path / key / "config.yaml").dataset.template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("export.run={run} +model.config.rms_norm_eps=1", "model.config.rms_norm_eps does not apply"),
        ("export.run={run} lora.rank=4", "lora.rank does not apply"),
        ("model.name_or_path={run}/model export.step=2", "Name the run with export.run"),
    ],
)
def test_no_setting_is_ignored(tmp_path, finished, overrides, message):
    with pytest.raises(UserError, match=message):
        evaluate(tmp_path, overrides.format(run=finished))


@pytest.mark.parametrize(("overrides", "dtype"), [([], "bfloat16"), (["export.dtype=base"], "float32")])
def test_export_takes_the_runs_type_unless_one_is_named(tmp_path, finished, overrides, dtype):
    api.export([f"export.run={finished}", f"output_dir={tmp_path}", *overrides])
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == dtype


def with_another_rope(base, copy):
    settings = json.loads((shutil.copytree(base, copy) / "config.json").read_text())
    settings["rope_parameters"]["rope_theta"] *= 2
    (copy / "config.json").write_text(json.dumps(settings))
    return copy


@pytest.mark.parametrize("command", [api.export, api.evaluate])
def test_a_base_with_another_config_is_refused(tmp_path, qwen, finished, command):
    changed = with_another_rope(qwen, tmp_path / "changed")
    with pytest.raises(UserError, match="not what the run started from.*rope_parameters"):
        command([f"export.run={finished}", f"model.name_or_path={changed}", f"output_dir={tmp_path / 'out'}"])


@pytest.mark.long
def test_an_adapter_of_ours_is_refused_on_another_base(tmp_path, qwen):
    data = f"dataset.path={ORDERS} dataset.max_records=2"
    train(tmp_path / "sft", f"model.name_or_path={qwen} lora.rank=2", data, SHORT)
    api.export([f"export.run={tmp_path / 'sft'}", "lora.merge=false", f"output_dir={tmp_path / 'exported'}"])
    others = {"rope_parameters": with_another_rope(qwen, tmp_path / "rope")}
    others["its weights"] = save_tiny(tmp_path / "weights", initializer_range=0.2)
    for (difference, base), adapter in zip(others.items(), ["sft/adapter", "exported"], strict=True):
        with pytest.raises(UserError, match=f"not the base that the adapter.*{difference}"):
            evaluate(tmp_path / "out", f"model.name_or_path={base} lora.start_from={tmp_path / adapter}", data)


@pytest.mark.long
def test_a_run_outlives_the_adapter_that_it_began_from(tmp_path, qwen):
    rows = [{"prompt": chat(f"Q{at}")["messages"], "chosen": "Zw", "rejected": "No"} for at in range(4)]
    sft = f"model.name_or_path={qwen} lora.rank=2 dataset.path={ORDERS} dataset.max_records=4 {SHORT}"
    dpo = f"""model.name_or_path={tmp_path}/sft/adapter objective=dpo dataset=preference dataset.eval_split=train[:2]
        dataset.path={write_lines(tmp_path / "pairs.jsonl", rows)} optimizer.schedule=constant {SHORT}"""
    train(tmp_path / "sft", sft)
    train(tmp_path / "unbroken", dpo, "train.epochs=4")
    train(out := tmp_path / "dpo", dpo, "train.epochs=2")
    last, weights = metrics(out)[1][-1], exported(out / "model")

    train(tmp_path / "sft", sft, "train.epochs=9")
    assert scores(evaluate(tmp_path / "scored", f"export.run={out}").metrics) == pytest.approx(scores(last))
    train(out, dpo, "train.epochs=3")
    shutil.rmtree(tmp_path / "sft")
    out = out.rename(tmp_path / "moved")
    api.export([f"export.run={out}", "export.step=2", f"output_dir={tmp_path / 'exported'}"])
    torch.testing.assert_close(exported(tmp_path / "exported"), weights, rtol=0, atol=0)
    train(out, dpo, "train.epochs=4")
    torch.testing.assert_close(exported(out / "model"), exported(tmp_path / "unbroken/model"), rtol=0, atol=0)


@pytest.mark.long
def test_a_run_outlives_its_tokenizer_folder(tmp_path, qwen):
    tiny_tokenizer("appending").save_pretrained(tokenizer := tmp_path / "tokenizer")
    original = {path.name: path.read_bytes() for path in tokenizer.iterdir()}
    (tokenizer / "tokens.bin").write_text("This is no part of the tokenizer.")
    base = f"""model.name_or_path={qwen} dataset.path={ORDERS} dataset.split=train[:8] dataset.eval_split=train[-2:]
        optimizer.schedule=constant {SHORT}"""
    settings = f"{base} model.tokenizer={tokenizer}"
    train(tmp_path / "unbroken", settings, "train.max_steps=3")
    train(out := tmp_path / "run", settings, "train.max_steps=1")
    assert not (out / "start_tokenizer" / "tokens.bin").exists()

    tiny_tokenizer(metaspace=True).save_pretrained(tokenizer)
    train(out, settings, "train.max_steps=2")
    shutil.rmtree(tokenizer)
    out = out.rename(tmp_path / "moved")
    last = metrics(out)[1][-1]
    assert scores(evaluate(tmp_path / "scored", f"export.run={out}").metrics) == pytest.approx(scores(last))
    api.export([f"export.run={out}", f"output_dir={tmp_path / 'exported'}"])
    assert {name: (tmp_path / "exported" / name).read_bytes() for name in original} == original
    train(out, settings, "train.max_steps=3")
    torch.testing.assert_close(exported(out / "model"), exported(tmp_path / "unbroken/model"), rtol=0, atol=0)

    for folder in ("checkpoints", "model"):
        shutil.rmtree(out / folder)
    train(out, base, "train.max_steps=1")
    assert not (out / "start_tokenizer").exists()


@pytest.mark.long
def test_a_resume_deletes_no_checkpoint_that_the_earlier_start_would_have_kept(tmp_path, qwen):
    def steps_after(*overrides):
        settings = f"model.name_or_path={qwen} dataset.max_records=8 dataset.eval_split=train[:1] checkpoint.every=1"
        train(tmp_path, settings, SHORT, *overrides)
        return sorted(int(path.name.removeprefix("step-")) for path in tmp_path.glob("checkpoints/step-*"))

    worst_is_best = "train.eval_every=1 evaluation.mode=max"
    assert steps_after(worst_is_best, "train.max_steps=3 checkpoint.keep=100 checkpoint.keep_best=true") == [0, 1, 2, 3]
    assert steps_after(worst_is_best, "train.max_steps=4") == [0, 1, 2, 3, 4]
    assert steps_after(worst_is_best, "train.max_steps=5 checkpoint.keep=1") == [0, 5]
    assert steps_after(worst_is_best, "train.max_steps=6 checkpoint.keep_best=false") == [6]


@pytest.mark.long
def test_a_resume_keeps_the_split_and_the_length_that_the_run_began_with(tmp_path, qwen):
    path = write_lines(tmp_path / "d.jsonl", [*read_lines(ORDERS)[:40], chat("Q" * 400, "k")])
    settings = f"model.name_or_path={qwen} dataset.path={path} optimizer.schedule=constant {SHORT}"
    as_released = (
        "dataset.shuffle_seed=42 dataset.split=train[32:] dataset.eval_split=train[:32] dataset.max_length=256"
    )
    train(tmp_path / "unbroken", settings, as_released, "train.max_steps=2")
    train(tmp_path / "out", settings, as_released, "train.max_steps=1")
    train(tmp_path / "out", settings, "train.max_steps=2")
    assert metrics(tmp_path / "out")[1][-1] == metrics(tmp_path / "unbroken")[1][-1]
