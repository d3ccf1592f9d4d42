"""What follows a metric: the best checkpoint, early stopping, a sweep, the report and the loggers."""

import shutil
import threading

import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from app.checkpoint.resume import Finished
from app.report import run as report
from app.train import main
from app.training import loop
from app.training.optimizer import Updater
from tests.helpers import chat, configure, exported, in_this_process, metrics, run, train, write_lines

SETTINGS = (
    "dataset.max_records=40 dataset.eval_split='train[:2]' train.batch_size=2 train.show_answers=0 optimizer.lr=1e-3"
)
ACCURACY = [0.1, 0.3, 0.2, 0.5, 0.49, 0.4, 0.45, 0.6, 0.1, 0.1, 0.1, 0.1]  # by step


@pytest.fixture
def scripted(monkeypatch, qwen):
    """Trains with token accuracy as `scripted.accuracy` has it, and the held-out loss as any `scripted.losses`."""
    measure, real = loop.Trainer._evaluate, loop.evaluate

    def evaluate(trainer, lines):
        def with_accuracy(evaluators):
            found = real(evaluators)
            found.metrics["eval_token_accuracy"] = run.accuracy[trainer.progress.step]
            if run.losses:
                found.metrics["eval_loss"] = run.losses[trainer.progress.step]
            return found

        monkeypatch.setattr(loop, "evaluate", with_accuracy)
        measure(trainer, lines)

    monkeypatch.setattr(loop.Trainer, "_evaluate", evaluate)
    monkeypatch.setattr("app.report.charts._chart", lambda *_: "")  # drawing takes most of a tiny job's time
    own = "train.max_steps=11 train.eval_every=1 evaluation.monitor=token_accuracy checkpoint.keep_best=true"

    def run(out, *more):
        return train(out, f"model.name_or_path={qwen}", SETTINGS, own, *more)

    run.accuracy = ACCURACY
    run.losses = None
    return run


def kept(out):
    return sorted(int(path.name.removeprefix("step-")) for path in out.glob("checkpoints/*"))


@pytest.mark.long
def test_early_stopping_survives_a_resume_and_ends_in_a_normal_export(tmp_path, scripted, capsys):
    settings = "evaluation.patience=3 checkpoint.every=5 checkpoint.keep=9"
    scripted(whole := tmp_path / "whole", settings)
    assert len(metrics(whole)[0]) == 6 and metrics(whole)[1][-1]["stopped_early"]
    assert "step 3, with the best eval_token_accuracy" in capsys.readouterr().out
    assert "stopped early" in (whole / "model" / "README.md").read_text()
    with pytest.raises(Finished, match="stopped early after step 6"):
        scripted(whole, settings)

    for name, lost in (("before", "step-00000006"), ("after", "nothing")):
        again = shutil.copytree(whole, tmp_path / name, ignore=shutil.ignore_patterns("*model", lost))
        scripted(again, settings)
        assert len(metrics(again)[0]) == 6
        for export in ("model", "best_model"):
            torch.testing.assert_close(exported(again / export), exported(whole / export), rtol=0, atol=0)

    scripted(whole, settings, "evaluation.patience=4")
    assert len(metrics(whole)[0]) == 11 and "step 7, with the best" in capsys.readouterr().out


@pytest.mark.long
def test_another_metric_or_direction_starts_the_comparison_again(tmp_path, scripted, capsys):
    scripted(tmp_path, "train.max_steps=4")
    scripted(tmp_path, "train.max_steps=7 evaluation.mode=min")
    said = capsys.readouterr()
    assert "keep_best starts again" in said.err and "step 5, with the best" in said.out


@pytest.mark.long
def test_a_tie_goes_to_the_lower_loss_also_across_a_resume(tmp_path, scripted, capsys):
    scripted.accuracy = [0.0] * 12
    scripted.losses = [5, 4, 3, 3.5, 3.2, *[1] * 7]
    for steps in (3, 11):
        scripted(tmp_path, f"evaluation.patience=2 train.max_steps={steps}")
        assert "step 2, with the best" in capsys.readouterr().out
    assert len(metrics(tmp_path)[0]) == 4


@pytest.mark.long
def test_keep_best_on_a_resume_counts_earlier_evaluations(tmp_path, scripted, capsys):
    """The first start monitors the loss, and the accuracy is best at step 3."""
    first = "checkpoint.keep_best=false evaluation.monitor=loss checkpoint.every=1 checkpoint.keep=9 train.max_steps=5"
    scripted(whole := tmp_path / "whole", first)
    pruned = shutil.copytree(whole, tmp_path / "pruned", ignore=shutil.ignore_patterns("step-00000003"))
    scripted(whole, "train.max_steps=6 checkpoint.keep=1")
    assert "step 3, with the best" in capsys.readouterr().out and kept(whole) == [3, 6]

    scripted(pruned, "train.max_steps=6 checkpoint.keep=1")
    said = capsys.readouterr()
    assert "step 3 had the best" in said.err and "export.step=4" in said.err and "with the best" not in said.out
    assert kept(pruned) == [4, 6] and not (pruned / "best_model").exists()
    scripted(pruned, "train.max_steps=8 checkpoint.keep=1")
    assert "step 7, with the best" in capsys.readouterr().out and kept(pruned) == [7, 8]


@pytest.mark.long
def test_keep_best_on_a_resume_recovers_the_original_weights(tmp_path, scripted, qwen):
    scripted.accuracy = [0.9, 0.1, 0.2]
    scripted(tmp_path, "train.max_steps=1 checkpoint.keep_best=false")
    scripted(tmp_path, "train.max_steps=2")
    torch.testing.assert_close(exported(tmp_path / "best_model"), exported(qwen), rtol=0, atol=0)


@pytest.mark.long
def test_evaluations_of_other_held_out_data_never_count_again(tmp_path, scripted, capsys):
    scripted.accuracy = [0.1, 0.9, 0.3, 0.2]
    common = "dataset.split=train[8:] checkpoint.every=1 checkpoint.keep=9"
    scripted(tmp_path, common, "train.max_steps=1 checkpoint.keep_best=false")
    scripted(tmp_path, common, "train.max_steps=2 checkpoint.keep_best=false dataset.eval_split=train[2:4]")
    scripted(tmp_path, common, "train.max_steps=3 dataset.eval_split=train[2:4]")
    assert "step 2, with the best" in capsys.readouterr().out


@pytest.mark.long
def test_a_sweep_puts_the_highest_accuracy_first(tmp_path, qwen):
    settings = [
        f"model.name_or_path={qwen}",
        *SETTINGS.split()[:-1],
        "evaluation.monitor=token_accuracy",
        "output_dir=out",
    ]
    said = run("train", "--multirun", *settings, "optimizer.lr=0,1e-2", cwd=tmp_path).stdout
    low, high = (metrics(tmp_path / "out" / job)[1][-1]["eval_token_accuracy"] for job in "01")
    assert low < high and said.index("Job  Token accuracy") < said.index(f"\n1    {high:.4f}") < said.index(
        f"\n0    {low:.4f}"
    )


@pytest.mark.parametrize(
    ("monitor", "direction", "sign"),
    [("loss", None, 1), ("token_accuracy", None, -1), ("token_accuracy", "maximize", 1)],
)
@pytest.mark.quick_every(3)
def test_a_sweeper_gets_the_metric_with_the_sign_that_it_needs(tmp_path, qwen, monkeypatch, monitor, direction, sign):
    hydra = OmegaConf.create({"mode": None, "sweeper": {"direction": direction}})
    monkeypatch.setattr(HydraConfig, "get", lambda: hydra)
    overrides = (
        f"model.name_or_path={qwen} output_dir={tmp_path} {SETTINGS} optimizer.lr=1e-2 evaluation.monitor={monitor}"
    )
    with in_this_process():
        value = main(configure(*overrides.split()), None, None)
    assert value == sign * metrics(tmp_path)[1][-1][f"eval_{monitor}"] != 0


@pytest.mark.long
def test_the_report_is_there_during_the_run_and_has_the_datas_warnings_as_the_card_does(tmp_path, qwen, monkeypatch):
    written, write, update, pages = threading.Event(), report.write_report, Updater.step, []

    def noted(*arguments, **options):
        write(*arguments, **options)
        written.set()

    def waiting(*arguments):
        assert written.wait(60)
        pages.append((tmp_path / "report.html").read_text())
        update(*arguments)

    monkeypatch.setattr(report, "write_report", noted)
    monkeypatch.setattr(Updater, "step", waiting)
    path = write_lines(tmp_path / "d.jsonl", [chat("q", "a"), chat("q", "z" * 99), chat("r", "z" * 99)])
    train(
        tmp_path,
        f"model.name_or_path={qwen} dataset=chat dataset.path={path} dataset.max_length=64 dataset.eval_split=train",
        "dataset.split=train",
    )
    card, last = (tmp_path / "model" / "README.md").read_text(), (tmp_path / "report.html").read_text()
    assert "Running" in pages[0] and "Finished" in last and f"{qwen.name}, trained on d.jsonl" in last
    assert all("Training: 2 x record dropped" in text for text in (pages[0], last, card)) and str(tmp_path) not in card
    assert "dataset.max_length=64" in last and "train.seed=" not in last


def logged_by_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars("loss")]


def logged_by_mlflow(folder, uri="sqlite:///{}/mlflow.db"):
    import mlflow

    client = mlflow.MlflowClient(uri.format(folder))
    [one] = client.search_runs([client.get_experiment_by_name("spanloom").experiment_id])
    assert one.info.status == "FINISHED" and one.data.params["optimizer.lr"] == "0.001"
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(one.info.run_id, "loss"))


@pytest.mark.parametrize(
    ("logger", "read"),
    [
        ("tensorboard", logged_by_tensorboard),
        pytest.param("mlflow", logged_by_mlflow, marks=pytest.mark.long),
        pytest.param("mlflow logger.uri={}/runs", lambda out: logged_by_mlflow(out, "{}/runs"), marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_a_logger_gets_each_step_of_a_run_that_is_continued(tmp_path, qwen, monkeypatch, logger, read):
    monkeypatch.chdir(tmp_path)
    for steps in (2, 4):
        train(tmp_path, f"model.name_or_path={qwen} logger={logger.format(tmp_path)} train.max_steps={steps}", SETTINGS)
    assert read(tmp_path) == [(line["step"], pytest.approx(line["loss"])) for line in metrics(tmp_path)[0]]
