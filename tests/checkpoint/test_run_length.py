"""Parts of an epoch, intervals by epoch or by share, and a `wsd` run that is lengthened."""

import itertools
import shutil

import pytest
import torch
from transformers import get_wsd_schedule

from app.batching import sampler
from app.batching.sampler import all_steps, count_steps
from app.config import OptimizerConfig, Schedule
from app.config.schedule import Interval
from app.launch.sweep_jobs import JobSettings
from app.messages import UserError
from app.training.optimizer import learning_rate
from tests.helpers import ORDERS, configure, exported, load, metrics, resolved, train

DATA = f"""dataset=chat dataset.path={ORDERS} dataset.split='train[:6]' dataset.eval_split='train[-1:]'
    train.batch_size=2 train.show_answers=0 optimizer.lr=1e-3"""
WSD = "optimizer.schedule=wsd optimizer.decay_ratio=0.5 optimizer.warmup_ratio=0.4 checkpoint.keep=1"


def kept(folder):
    return [path.name.removeprefix("step-").lstrip("0") for path in sorted((folder / "checkpoints").iterdir())]


@pytest.fixture(scope="module")
def corpus():
    return load(ORDERS, max_records=100).train


@pytest.mark.parametrize(("epochs", "steps"), [(0.5, 50), (0.07, 7), (1e-9, 1), (2.001, 201), (2.0, 200), ("'3'", 300)])
def test_a_part_of_an_epoch_is_that_share_of_its_steps(corpus, epochs, steps):
    config = resolved(f"train.epochs={epochs}", "train.batch_size=1")
    assert count_steps(corpus, config.batches, config.length) == steps


def test_epochs_of_unlike_length_each_end_once(corpus, monkeypatch):
    monkeypatch.setattr(sampler, "_WHOLE_EPOCH", 50)
    monkeypatch.setattr(sampler, "_WINDOW", 30)
    config = resolved("train.epochs=2.5", "train.batch_tokens=1000")
    steps = list(itertools.takewhile(lambda step: step.after.epoch < 5, all_steps(corpus, config.batches)))
    epochs = [step.after.epoch for step in steps]
    assert [step.ends_epoch for step in steps[:-1]] == [now != then for now, then in itertools.pairwise(epochs)]
    expected = epochs.count(1) + epochs.count(2) + (epochs.count(3) + 1) // 2
    assert count_steps(corpus, config.batches, config.length) == expected
    last = epochs.count(1) - 1
    assert next(all_steps(corpus, config.batches, steps[last - 1].after)).ends_epoch


@pytest.mark.parametrize(("value", "steps", "due"), [(0.25, 10, [3, 6, 9]), (0.28, 25, [7, 14, 21]), (4, 9, [4, 8])])
def test_an_interval_in_steps_or_as_a_share(value, steps, due):
    assert [step for step in range(1, steps + 1) if Interval.of(value).is_due(step, steps, True)] == due


@pytest.mark.long
def test_a_run_evaluates_and_saves_by_epoch_or_by_share(tmp_path, qwen):
    settings = f"model.name_or_path={qwen} {DATA} train.epochs=1.5 checkpoint.keep=9"
    for out, evaluating, saving in ((tmp_path / "a", "epoch", 0.4), (tmp_path / "b", 0.4, "epoch")):
        train(out, settings, f"train.eval_every={evaluating} checkpoint.every={saving}")
        due = {"epoch": [3, 5], 0.4: [2, 4, 5]}
        assert [line["step"] for line in metrics(out)[1]] == [0, *due[evaluating]]
        assert list(map(int, kept(out))) == due[saving]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        *[
            (f"train.epochs={value}", "train.epochs is .* positive number")
            for value in ["-1", "nan", "inf", "true", "null", "x"]
        ],
        *[
            (f"checkpoint.every={value}", "checkpoint.every is .* share")
            for value in ["0", "1.0", "2.5", "false", "[1]"]
        ],
        ("train.eval_every=steps", "train.eval_every is 'steps'"),
        ("checkpoint.every=epoch dataset.streaming=true", "a stream's steps"),
        ("optimizer.decay_ratio=0.2", "Add optimizer.schedule=wsd"),
        ("optimizer.schedule=wsd optimizer.decay_ratio=0", "optimizer.decay_ratio is 0"),
        *[(f"train.price_per_gpu_hour={value}", "train.price_per_gpu_hour is") for value in ("-1", "inf", "nan")],
    ],
)
def test_a_mistake_is_named(overrides, words):
    with pytest.raises(UserError, match=words):
        configure(*overrides.split())


def test_a_sweeps_job_may_grow_by_a_part_of_an_epoch():
    half = JobSettings.of(configure("train.epochs=0.5"), ())
    whole = JobSettings.of(configure("checkpoint.every=epoch", "train.price_per_gpu_hour=2"), ())
    assert whole.distance(half) == 3 and half.distance(whole) is None


def test_wsd_decays_as_transformers_does():
    config = OptimizerConfig(lr=1.0, schedule=Schedule.wsd, warmup_steps=4, decay_ratio=0.28, min_lr_ratio=0.1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    [theirs] = get_wsd_schedule(optimizer, 4, 7, 25, decay_type="linear", min_lr_ratio=0.1).lr_lambdas
    expected = [0.25, 0.5, 0.75, 1.0, *map(theirs, range(4, 25))]  # their warm-up begins with a step at zero
    assert [learning_rate(step, 25, config) for step in range(1, 26)] == pytest.approx(expected)


@pytest.mark.long
def test_a_lengthened_wsd_run_is_the_run_that_was_that_long(tmp_path, qwen, capsys):
    """Muon has AdamW beside it, so the state of both must come back."""
    settings = f"model.name_or_path={qwen} optimizer=muon {DATA} {WSD}"
    short, long = tmp_path / "short", tmp_path / "long"
    train(short, settings, "train.max_steps=4")
    assert kept(short) == ["2", "4"]
    train(short, settings, "train.max_steps=6")
    said = capsys.readouterr().out
    assert "goes back to step 2" in said and "optimizer.warmup_steps=2" in said
    train(short, settings, "train.max_steps=8")
    assert kept(short) == ["4", "4.decayed", "6.decayed", "8"] and (short / "model-step-6").exists()

    train(long, settings, "train.max_steps=8 optimizer.warmup_steps=2")
    torch.testing.assert_close(exported(short / "model"), exported(long / "model"), rtol=0, atol=0)
    ours, expected = ([(line["lr"], line["loss"]) for line in metrics(out)[0]] for out in (short, long))
    assert ours == expected


@pytest.mark.long
def test_a_wsd_run_says_when_it_cannot_keep_to_its_phases(tmp_path, qwen, capsys):
    settings = f"model.name_or_path={qwen} {DATA} {WSD}"
    train(tmp_path, settings, "train.max_steps=3")
    assert "leaves 1 for the decay" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000002")
    train(tmp_path, settings, "train.max_steps=8")
    assert "goes on from the decayed weights" in capsys.readouterr().err
    assert [line["lr"] * 1e3 for line in metrics(tmp_path)[0]] == pytest.approx([0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25])
