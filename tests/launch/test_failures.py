import re
import signal
import subprocess
import time

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import GenerationConfig

from tests.helpers import command, environment, metrics, read_lines, run, save_tiny


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.max_step=3", "max_step"),
        ("train.precision=fp8", "bf16"),
        ("collator=packed collator.max_tokens=64 dataset.max_length=99", "dataset.max_length=64"),
        ("model.name_or_path=nobody/nothing", "model.name_or_path=FOLDER"),
    ],
)
@pytest.mark.long
def test_a_mistake_is_a_short_message(tmp_path, arguments, message):
    said = run("train", *arguments.split(), cwd=tmp_path, fails=True).stderr
    assert message in said and len(said.splitlines()) < 25


@pytest.mark.long
def test_a_model_with_its_own_attention_is_refused_under_thd_and_trains_under_bshd(tmp_path):
    """In one sweep, whose failed job does not stop the next."""
    arguments = [f"model.name_or_path={save_tiny(tmp_path / 'm', 'bloom')}", "train.max_steps=2", "output_dir=out"]
    # As in some published models, which transformers loads but will not save.
    (tmp_path / "m" / "generation_config.json").write_text('{"temperature": 0.5, "do_sample": false}')
    result = run("train", "--multirun", *arguments, "collator=thd,bshd", cwd=tmp_path, fails=True)
    said = result.stderr
    assert said.count("Error:") == said.count("Add collator=bshd") == 1
    assert (tmp_path / "out" / "1" / "model").exists()
    assert GenerationConfig.from_pretrained(tmp_path / "out" / "1" / "model").temperature == 0.5
    before, *_, after = read_lines(tmp_path / "out" / "1" / "metrics.jsonl")
    assert after["eval_loss"] < before["eval_loss"]
    assert re.search(rf"\n1 +{after['eval_loss']:.4f} .*collator=bshd.*\n0 +not finished.*collator=thd", result.stdout)


@pytest.mark.long
def test_an_error_on_every_rank_is_told_once_and_fails_the_wandb_run(tmp_path, qwen, wandb_runs):
    arguments = ["parallel.dp=2", "optimizer.lr=1e30", "checkpoint.every=1", "logger=wandb", "output_dir=out"]
    said = run("train", f"model.name_or_path={qwen}", *arguments, cwd=tmp_path, fails=True).stderr
    assert said.count("stops with no export") == 1 and "orders.jsonl:" in said
    assert [found["exit_code"] for found in wandb_runs(tmp_path / "out")] == [1]
    assert not (tmp_path / "out" / "model").exists()
    dcp_to_torch_save(max(tmp_path.glob("out/checkpoints/*")), tmp_path / "saved.pt")
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "saved.pt").values())


@pytest.mark.long
def test_signals_and_kills_leave_one_run_that_wandb_follows(tmp_path, qwen, wandb_runs):
    """SIGTERM saves, and ends a sweep too. A killed launcher takes its rank along."""
    arguments = [f"model.name_or_path={qwen}", "train.max_steps=100000", "logger=wandb", "train.show_answers=0"]

    def broken(number, *more):
        reached = steps()
        with subprocess.Popen(
            command("train", *more, *arguments), cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True
        ) as job:
            try:
                while job.poll() is None and steps() < reached + 30:
                    time.sleep(0.1)
                job.send_signal(number)
                said = job.communicate(timeout=60)[1]  # returns only when no process holds the pipe
            finally:
                job.kill()
        assert "Traceback" not in said
        return job.returncode

    def steps():
        lines = tmp_path / "out" / "0" / "metrics.jsonl"
        return lines.read_text().count("grad_norm") if lines.exists() else 0

    assert broken(signal.SIGTERM, "--multirun", "train.seed=0,1", "output_dir=out") == 128 + signal.SIGTERM
    out = tmp_path / "out" / "0"
    assert [path.name for path in out.glob("checkpoints/*")] == [f"step-{steps():08d}"]
    assert not (tmp_path / "out" / "1").exists()
    [first] = wandb_runs(out)
    assert first["losses"] == [line["loss"] for line in metrics(out)[0]]

    assert broken(signal.SIGKILL, f"output_dir={out}") == -signal.SIGKILL
    assert [path.name.rpartition("-")[2] for path in out.glob("wandb/offline-run-*")] == [first["id"]] * 2
