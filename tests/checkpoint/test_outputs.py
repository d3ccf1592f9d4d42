"""What a run leaves in its folder, and what it leaves alone."""

import json
import shutil

import pytest
import torch

from app.messages import UserError
from tests.helpers import ORDERS, exported, metrics, save_tiny, train, write_lines

SMALL = "dataset=chat train.batch_size=2 train.show_answers=0"
HELD_OUT = f"{SMALL} dataset.path={ORDERS} dataset.split='train[:8]' dataset.eval_split='train[-2:]'"
BEST = "checkpoint.keep_best=true train.eval_every=1"
PAIRS = [{"prompt": f"q{number}", "chosen": "yes", "rejected": "no"} for number in range(4)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stop(folder, step):
    """As if a signal had ended the run after this step."""
    shutil.rmtree(folder / "model")
    for later in sorted((folder / "checkpoints").iterdir())[step:]:
        shutil.rmtree(later)


@pytest.mark.parametrize(
    "name", ["config.yaml", "metrics.jsonl", "report.html", "model/config.json", "adapter/a.bin", "best_model/a.bin"]
)
def test_the_users_own_files_are_never_touched(tmp_path, qwen, name):
    (own := tmp_path / name).parent.mkdir(exist_ok=True)
    own.write_text("train: {epochs: 2}\n")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"{name.partition('/')[0]}, but what is there is not from a Spanloom run"):
        train(tmp_path, f"model.name_or_path={qwen} lora.rank=2", HELD_OUT, BEST)
    assert contents(tmp_path) == before


@pytest.mark.long
def test_folders_that_the_run_does_not_write_may_stay(tmp_path, qwen):
    for name in ("adapter", "best_model", "checkpoints/step-500"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "mine").write_text(name)
    before = contents(tmp_path)
    for steps in (1, 2):
        train(tmp_path, f"model.name_or_path={qwen} train.max_steps={steps} checkpoint.keep=1", HELD_OUT)
    assert contents(tmp_path).items() >= before.items() and (tmp_path / "model-step-1").exists()


@pytest.mark.long
def test_a_run_that_is_ended_where_it_stopped_gets_its_last_evaluation(tmp_path, qwen):
    settings = f"model.name_or_path={qwen} {HELD_OUT} optimizer.lr=1e-2 optimizer.schedule=constant checkpoint.every=1"
    train(whole := tmp_path / "whole", settings, "train.max_steps=2")
    train(out := tmp_path / "out", settings, "train.max_steps=3 checkpoint.keep=3")
    stop(out, 2)
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo\n\0\0')
    train(out, settings, "train.max_steps=2")
    assert metrics(out)[1] == metrics(whole)[1]
    assert f"{metrics(whole)[1][-1]['eval_loss']:.4f} at step 2" in (out / "model" / "README.md").read_text()


@pytest.mark.long
def test_the_best_model_may_be_the_untrained_one(tmp_path, qwen, capsys):
    settings = f"model.name_or_path={qwen} {HELD_OUT} {BEST} optimizer.lr=3 checkpoint.keep=1"
    for steps in (2, 3):
        train(tmp_path, settings, f"train.max_steps={steps}")
        first, *later = (line["eval_loss"] for line in metrics(tmp_path)[1])
        assert first < min(later) and "the best model is the untrained one" in capsys.readouterr().err
        torch.testing.assert_close(exported(tmp_path / "best_model"), exported(qwen), rtol=0, atol=0)


@pytest.mark.long
def test_losses_under_another_beta_do_not_decide_the_best(tmp_path, qwen, capsys):
    path = write_lines(tmp_path / "pairs.jsonl", PAIRS)
    settings = f"""model.name_or_path={qwen} {SMALL} dataset=preference objective=dpo dataset.path={path} {BEST}
        dataset.eval_path={path} optimizer.lr=1e-3 optimizer.schedule=constant""".replace("dataset=chat", "")
    train(out := tmp_path / "out", settings, "train.max_steps=1 objective.beta=1")
    train(out, settings, "train.max_steps=2 objective.beta=0.01")
    _, before, after = (line["eval_loss"] for line in metrics(out)[1])
    said = capsys.readouterr()
    assert before < after and "not comparable" in said.err and "The model of step 2" in said.out


def test_keep_best_takes_a_blend_whose_sources_hold_their_own_data_out(tmp_path, qwen):
    source = (
        f"+dataset.blend.a.path={ORDERS} +dataset.blend.a.split='train[:4]' +dataset.blend.a.eval_split='train[-2:]'"
    )
    train(tmp_path, f"model.name_or_path={qwen} {SMALL} {BEST} train.max_steps=1", source)
    assert (tmp_path / "best_model").exists() and "eval_loss/a" in metrics(tmp_path)[1][-1]


@pytest.mark.long
def test_models_with_weights_under_a_name_of_their_own_have_their_own_references(tmp_path):
    path = write_lines(tmp_path / "pairs.jsonl", PAIRS)
    for spread in (0.1, 0.2):
        folder = save_tiny(tmp_path / f"model{spread}", initializer_range=spread)
        (folder / "model.safetensors").rename(folder / "own.safetensors")
        config = json.loads((folder / "config.json").read_text()) | {"initializer_range": 0.1}
        (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "own.safetensors"}))
        settings = f"model.name_or_path={folder} dataset=preference objective=dpo dataset.path={path}"
        train(out := tmp_path / f"out{spread}", settings, "train.max_steps=1 train.show_answers=0")
        assert metrics(out)[0][0]["reward_margin"] == pytest.approx(0, abs=1e-5)
