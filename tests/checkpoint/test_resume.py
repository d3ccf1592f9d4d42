"""A run that stopped in the middle of its second epoch, started again."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM

from app.checkpoint.manifest import MANIFEST
from app.checkpoint.outputs import Outputs
from app.data.store.chunk import Chunk
from app.data.store.token_store import open_store
from app.launch.job import fingerprint_job, prepare_job
from app.launch.run import choose_start
from app.messages import UserError
from app.planning.devices import find_device
from tests.helpers import (
    ORDERS,
    TEMPLATES,
    exported,
    load,
    metrics,
    pairs,
    read_lines,
    reference_loss,
    resolved,
    save_tiny,
    tiny_model,
    tiny_tokenizer,
    train,
    write_lines,
)

# The rows of `packed` decide the steps here, so another collator has to take them over from the checkpoint.
SETTINGS = f"""dataset=chat dataset.path={ORDERS} dataset.split='train[:24]' dataset.eval_split='train[-4:]'
    dataset.max_length=256 collator.max_tokens=256 train.batch_tokens=768 train.epochs=2 train.eval_every=2
    train.show_answers=0 optimizer.lr=1e-3 optimizer.eps=1e-5 checkpoint.every=1 checkpoint.keep=3"""
LAYOUT = "collator=packed parallel.dp=3"  # with two ranks, the order of a sum could not matter


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, qwen):
    out = tmp_path_factory.mktemp("unbroken")
    train(out, f"model.name_or_path={qwen}", SETTINGS, LAYOUT)
    return out


@pytest.fixture
def stopped(tmp_path, unbroken):
    """As a crash leaves it: metrics past the checkpoint and torn, and the next checkpoint half written."""
    out = shutil.copytree(unbroken, tmp_path / "out", ignore=shutil.ignore_patterns("model"))
    oldest, newer, newest = sorted((out / "checkpoints").iterdir())
    shutil.rmtree(newest)
    newer.rename(f"{newer}.partial")
    os.truncate(out / "metrics.jsonl", (out / "metrics.jsonl").stat().st_size - 5)
    position = json.loads((oldest / MANIFEST).read_text())["progress"]["position"]
    assert position["epoch"] == 2 and position["steps"] > 0
    return out


def plan(out, *overrides):
    config = resolved(*(word for text in (SETTINGS, *overrides) for word in text.split()))
    job = prepare_job(config)
    return choose_start(job, fingerprint_job(job), Outputs(out), find_device(config.given.train, 1))


def without(lines, *keys):
    return [{key: value for key, value in line.items() if key not in keys} for line in lines]


def test_the_same_layout_resumes_bit_for_bit(unbroken, stopped, qwen):
    before = metrics(unbroken)[0]
    train(stopped, f"model.name_or_path={qwen}", SETTINGS, LAYOUT)
    found, expected = (read_lines(out / "metrics.jsonl") for out in (stopped, unbroken))
    assert without(found, "seconds") == without(expected, "seconds")
    assert metrics(stopped)[0][:-2] == before[:-2], "the earlier steps were not taken again"
    torch.testing.assert_close(exported(stopped / "model"), exported(unbroken / "model"), rtol=0, atol=0)
    assert sorted(os.listdir(stopped / "checkpoints")) == sorted(os.listdir(unbroken / "checkpoints"))


@pytest.mark.long
def test_other_layouts_resume_to_rounding(unbroken, stopped, qwen):
    """Replicated to sharded with CP, and from that run's own checkpoint to one rank."""
    for layout in ("collator=thd parallel.cp=2 parallel.shard=true", "collator=bshd"):
        train(stopped, f"model.name_or_path={qwen}", SETTINGS, layout)
        lines = (
            without(read_lines(out / "metrics.jsonl"), "seconds", "computed_tokens") for out in (stopped, unbroken)
        )
        for found, expected in zip(*lines, strict=True):
            assert found == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(exported(stopped / "model"), exported(unbroken / "model"))
        shutil.rmtree(stopped / "model")
        shutil.rmtree(max((stopped / "checkpoints").iterdir()))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("dataset.split='train[:25]'", r"dataset.split \(was \"train\[:24\]\""),
        ("dataset.train_on.prompts=true", "dataset.train_on.prompts"),
        ("dataset.path={edited}", "contents of the data set's files"),
        (f"dataset.chat_template={TEMPLATES / 'other_last_stop.jinja'}", "the chat template"),
        ("model.tokenizer={tokenizer}", "the tokenizer's vocabulary"),
        ("model.name_or_path={nudged}", "the model's weights"),
        ("+model.config.rms_norm_eps=0.1", "model.config.rms_norm_eps"),
        ("lora.rank=4", "lora.rank"),
        ("train.seed=1", "train.seed"),
        ("train.batch_tokens=512", r"train.batch_tokens \(was 768, is 512\)"),
        ("train.max_steps=1", "already"),
    ],
)
@pytest.mark.quick_every(2)
def test_another_run_is_refused_with_the_difference_named(tmp_path, stopped, qwen, change, named):
    rows = read_lines(ORDERS)
    rows[3]["messages"][-1]["content"] += "!"
    tiny_tokenizer(metaspace=True).save_pretrained(tmp_path / "tokenizer")
    model = tiny_model("qwen3")
    model.lm_head.weight.data[100, 7] += 1e-3
    model.save_pretrained(save_tiny(tmp_path / "nudged"))
    places = {"edited": write_lines(tmp_path / "e.jsonl", rows)} | {n: tmp_path / n for n in ("tokenizer", "nudged")}
    files = {path: path.stat().st_size for path in stopped.rglob("*")}
    with pytest.raises(UserError, match=named):
        train(stopped, f"model.name_or_path={qwen}", SETTINGS, change.format(**places))
    assert files == {path: path.stat().st_size for path in stopped.rglob("*")}


def test_files_may_move_and_tuning_may_change(tmp_path, stopped, qwen, capsys):
    model, data = shutil.copytree(qwen, tmp_path / "moved"), shutil.copy(ORDERS, tmp_path / "moved.jsonl")
    assert plan(stopped, f"model.name_or_path={model} dataset.path={data} optimizer.lr=0.5").progress.step > 0
    assert "optimizer.lr (was 0.001, is 0.5)" in capsys.readouterr().err


@pytest.mark.long
def test_a_finished_run_is_refused_or_extended_and_never_overwritten(tmp_path, unbroken, qwen):
    out, last = shutil.copytree(unbroken, tmp_path / "out"), metrics(unbroken)[0][-1]["step"]
    with pytest.raises(UserError, match=f"finished run of {last} steps"):
        train(out, f"model.name_or_path={qwen}", SETTINGS)
    train(out, f"model.name_or_path={qwen}", SETTINGS, f"train.max_steps={last + 2}")
    steps = metrics(out)[0]
    assert [line["step"] for line in steps] == list(range(1, last + 3)) and steps[-1]["epoch"] == 3
    torch.testing.assert_close(exported(out / f"model-step-{last}"), exported(unbroken / "model"), rtol=0, atol=0)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(UserError, match="holds a finished run"):
        train(out, f"model.name_or_path={qwen}", SETTINGS, "train.max_steps=99")


def test_two_jobs_cannot_share_a_folder(stopped, qwen):
    with Outputs(stopped).claimed(), pytest.raises(UserError, match="Another job"):
        train(stopped, f"model.name_or_path={qwen}", SETTINGS)


@pytest.mark.parametrize("harm", ["cut", "flipped", "missing", "manifest"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(tmp_path, unbroken, qwen, capsys, harm):
    out = shutil.copytree(unbroken, tmp_path / "out", ignore=shutil.ignore_patterns("model"))
    *_, before, newest = sorted((out / "checkpoints").iterdir())
    path = newest / (MANIFEST if harm == "manifest" else "__0_0.distcp")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink() if harm == "missing" else path.write_bytes(content if harm == "flipped" else content[:-9])
    found = plan(out, f"model.name_or_path={qwen}")
    assert found.outputs.checkpoint(found.progress.step) == before and f"{newest} is damaged" in capsys.readouterr().err
    assert newest.with_suffix(".damaged").exists()


def test_a_later_format_or_no_whole_checkpoint_is_refused(stopped, qwen):
    [path] = stopped.glob(f"checkpoints/*[0-9]/{MANIFEST}")
    path.write_text('{"version": 2}')
    with pytest.raises(UserError, match="version 2.*Upgrade"):
        plan(stopped, f"model.name_or_path={qwen}")
    path.write_text("")
    with pytest.raises(UserError, match="All checkpoints are damaged"):
        plan(stopped, f"model.name_or_path={qwen}")


def test_an_unknown_field_is_named_and_a_missing_one_is_damage(stopped, qwen, capsys):
    [path] = stopped.glob(f"checkpoints/*[0-9]/{MANIFEST}")
    saved = json.loads(path.read_text())
    saved["note"] = saved["progress"]["position"]["lap"] = saved["run"]["identity"]["host"] = 1
    path.write_text(json.dumps(saved))
    assert plan(stopped, f"model.name_or_path={qwen}").progress.step == saved["progress"]["step"]
    said = capsys.readouterr().err
    assert "progress.position.lap, run.identity.host, note." in said and "damaged" not in said

    del saved["progress"]["position"]["window"]
    path.write_text(json.dumps(saved))
    with pytest.raises(UserError, match="All checkpoints are damaged"):
        plan(stopped, f"model.name_or_path={qwen}")
    assert "lacks the field 'window'" in capsys.readouterr().err


@pytest.mark.long
def test_the_best_checkpoint_outlasts_pruning_and_is_exported(tmp_path, qwen):
    """Two records at a high rate: the held-out loss falls and then rises."""
    settings = f"""model.name_or_path={qwen} dataset.max_records=2 train.max_steps=30 train.eval_every=3
        optimizer.lr=2e-2
        optimizer.schedule=constant checkpoint.keep=1 checkpoint.keep_best=true train.show_answers=0"""
    train(tmp_path, settings)
    best = min(metrics(tmp_path)[1][1:], key=lambda line: line["eval_loss"])
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [f"step-{step:08d}" for step in (best["step"], 30)]
    held = load("bundled:orders", tiny_tokenizer("forgetful"), shuffle_seed=42, split="train[:32]").train
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "best_model")
    assert reference_loss(model, pairs(held)).item() == pytest.approx(best["eval_loss"], rel=1e-5)


def test_version_1_of_the_format(tmp_path, unbroken):
    """Users' checkpoints hold these names, and this digest of their tokens. A change needs a migration."""
    folder = max((unbroken / "checkpoints").iterdir())
    saved = json.loads((folder / MANIFEST).read_text())
    assert saved["version"] == 1 and set(saved["progress"]) == {"step", "position", "best_step", "best_loss"}
    assert set(saved["progress"]["position"]) == {"epoch", "window", "steps", "cursors"}
    assert set(saved["run"]) == {"id", "steps", "batches", "identity", "stop_ids"}  # the last is optional
    names = set(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)
    fields = [f"optimizer/model.norm.weight/{field}" for field in ("step", "exp_avg", "exp_avg_sq")]
    assert {"model/model.norm.weight", *fields, "random/2/cpu"} <= names

    arrays = {"tokens": [5, 6, 7], "mask": [0, 1, 1], "lengths": [3], "sample_counts": [1], "split_indices": [0]}
    store = open_store(tmp_path, "key", lambda: [Chunk({name: np.array(array) for name, array in arrays.items()})])
    assert store.digest == "3e31e99481e19a1d12327eaef7dd2b2e66e877ed354c9c6cf0ff0cf25181ef9e"
