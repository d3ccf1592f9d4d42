"""Each objective with its neighbours: the preview, the dry run, resuming, the best step, evaluation and the export."""

import shutil

import pytest
import torch

from app import api
from app.messages import UserError
from tests.helpers import chat, configure, evaluate, exported, metrics, save_tiny, tiny_tokenizer, train, write_lines

QUESTIONS = [f"Order {number}: " + "soup " * number for number in range(6)]
PAIRS = [{"prompt": chat(text)["messages"], "chosen": "1x soup", "rejected": "No, not today"} for text in QUESTIONS]
FEEDBACK = [chat(text, "No" if at % 3 else "1x soup") | {"label": not at % 3} for at, text in enumerate(QUESTIONS)]
DATA = {
    "distill": ("chat", [chat(text, "1x soup") for text in QUESTIONS]),
    "kto": ("feedback", FEEDBACK),
    "classify": ("labelled", [{"text": text, "label": at // 3} for at, text in enumerate(QUESTIONS)]),
}
OWN_METRICS = {"distill": "teacher_agreement", "classify": "recall.1", "kto": "reward_desirable"}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("teacher"), "llama")


def settings(tmp_path, objective, model, teacher):
    kind, rows = DATA.get(objective, ("preference", PAIRS))
    path = write_lines(tmp_path / "data.jsonl", rows)
    words = f"model.name_or_path={model} objective={objective} dataset={kind} dataset.path={path}"
    return f"{words} dataset.eval_path={path}" + f" objective.teacher={teacher}" * (objective == "distill")


@pytest.mark.long
@pytest.mark.parametrize("objective", ["distill", "kto", "simpo", "orpo", "ipo", "reward", "classify"])
def test_a_run_resumes_keeps_its_best_step_and_is_scored_again(tmp_path, qwen, teacher, objective, capsys):
    words, metric = settings(tmp_path, objective, qwen, teacher), OWN_METRICS.get(objective, "reward_margin")
    # The last step of each epoch has one record, and each epoch pairs KTO's records in another way.
    run = f"{words} train.max_steps=4 train.batch_size=5 optimizer.lr=1e-3 train.eval_every=2 checkpoint.every=2"
    run += f" checkpoint.keep_best=true evaluation.monitor={metric} dataset.cache_dir={tmp_path / 'cache'}"
    api.preview(words.split())
    train(tmp_path / "dry", run, "train.dry_run=true")
    assert ("frozen models" in capsys.readouterr().out) == (objective == "distill")

    train(tmp_path / "whole", run)
    steps, evaluations = metrics(tmp_path / "whole")
    assert evaluations[-1]["eval_loss"] < evaluations[0]["eval_loss"]
    assert metric.partition(".")[0] in (tmp_path / "whole" / "report.html").read_text().replace(" ", "_").lower()
    best = evaluate(tmp_path / "best", f"export.run={tmp_path / 'whole'} export.step=best").metrics
    assert best[f"eval_{metric}"] == pytest.approx(max(own[f"eval_{metric}"] for own in evaluations), abs=1e-5)

    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("*model", "step-*4"))
    shutil.rmtree(tmp_path / "cache")
    train(tmp_path / "resumed", run)
    assert "Resuming" in capsys.readouterr().out
    assert [own["loss"] for own in metrics(tmp_path / "resumed")[0]] == pytest.approx([own["loss"] for own in steps])
    again = api.export([f"export.run={tmp_path / 'resumed'}", f"output_dir={tmp_path / 'again'}"]).output_dir
    torch.testing.assert_close(exported(again), exported(tmp_path / "whole" / "model"))


@pytest.mark.long
def test_a_run_does_not_resume_under_another_teacher(tmp_path, qwen):
    run = settings(tmp_path, "distill", qwen, save_tiny(tmp_path / "teacher", "llama"))
    train(tmp_path / "run", run, "train.max_steps=1")
    with pytest.raises(UserError, match="quantization of the objective's frozen models"):
        train(tmp_path / "run", run, "train.max_steps=2 objective.teacher_quantize=nf4")
    save_tiny(tmp_path / "teacher", "llama", initializer_range=0.2)
    with pytest.raises(UserError, match="weights of the objective's frozen models"):
        train(tmp_path / "run", run, "train.max_steps=2")


def test_a_teacher_with_another_tokenizer_is_refused_before_any_weights_load(tmp_path, qwen):
    teacher = save_tiny(tmp_path / "teacher", "llama")
    tiny_tokenizer(metaspace=True).save_pretrained(teacher)
    (teacher / "model.safetensors").unlink()
    with pytest.raises(UserError, match="teacher cannot be used.* has another vocabulary"):
        train(tmp_path / "run", settings(tmp_path, "distill", qwen, teacher))


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("objective=kto dataset=chat", "Add dataset=feedback"),
        ("objective=kto dataset=preference", "Add dataset=feedback"),
        ("objective=classify dataset=feedback", "Add dataset=labelled"),
        ("objective=reward dataset=labelled", "Add dataset=preference"),
        ("objective=orpo dataset=chat", "Add dataset=preference"),
        ("dataset=feedback", "Add objective=kto"),
        ("dataset=labelled", "Add objective=classify"),
        ("objective=distill", "Add objective.teacher="),
        ("objective=distill objective.teacher=x objective.beta=0.3", "Add objective.divergence=jsd"),
        ("objective=distill objective.teacher=x objective.divergence=kl", "one of: forward, reverse, jsd"),
        ("objective=orpo objective.gamma=1", "Add objective=simpo"),
        ("objective=kto objective.desirable_weight=0", "to a positive number"),
        ("objective=classify objective.labels=[a,a]", "two or more different classes"),
        ("objective=reward dataset=preference dataset.train_on.history=false", "scores a whole text"),
    ],
)
@pytest.mark.quick_every(3)
def test_a_mistake_is_refused_with_its_fix(tmp_path, qwen, words, advice):
    with pytest.raises(UserError, match=advice):
        train(tmp_path, f"model.name_or_path={qwen} dataset.path=unread.jsonl", words)


def test_an_objective_brings_its_learning_rate_and_the_users_wins():
    assert configure("objective=kto").optimizer.lr != configure("objective=dpo").optimizer.lr == 2e-5
    assert configure("objective=kto", "optimizer=muon", "optimizer.lr=0.5").optimizer.lr == 0.5
