"""A tracker that is down, hangs or is killed neither holds a job nor loses its metrics."""

import base64
import json
import runpy
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import psutil
import pytest
import yaml

from app.checkpoint.outputs import Outputs
from app.launch import tracker_clients, trackers
from app.messages import UserError
from app.report.metrics import append_metrics
from tests.helpers import command, configure, environment, in_this_process, metrics

pytestmark = pytest.mark.long
PASSWORD = "s3cr3t-w0rd"


class MlflowServer(ThreadingHTTPServer):
    """This stands in for MLflow's REST API, with one experiment and one run."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.uri = f"http://ann:{PASSWORD}@127.0.0.1:{self.server_port}"
        self.failure = None
        self.batches_until_failure = None
        self.awake = threading.Event()
        self.awake.set()
        self.run = None
        self.batches = []

    def held(self, kind):
        return [entry for batch in self.batches for entry in batch.get(kind, [])]

    def steps(self, key):
        return [int(metric["step"]) for metric in self.held("metrics") if metric["key"] == key]

    def answer(self, call, asked):
        if call == "runs/create":
            assert self.run is None
            self.run = {"info": {"run_id": "r", "run_uuid": "r", "status": "RUNNING"}, "data": {"tags": asked["tags"]}}
        elif call == "runs/update":
            self.run["info"]["status"] = asked["status"]
        elif call == "runs/log-batch":
            assert len(asked.get("metrics", [])) <= 1000
            self.batches.append(asked)
            self.run["data"]["params"] = self.held("params")
            if len(self.batches) == self.batches_until_failure:
                self.failure = 503
        return {
            "experiments/get-by-name": {"experiment": {"experiment_id": "1"}},
            "runs/search": {"runs": [self.run] if self.run else []},
            "runs/create": {"run": self.run},
            "metrics/get-history": {
                "metrics": [m for m in self.held("metrics") if m["key"] == asked.get("metric_key")]
            },
        }.get(call, {})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}") | dict(
            parse_qsl(url.query)
        )
        self.server.awake.wait()
        known = self.headers["Authorization"] == f"Basic {base64.b64encode(f'ann:{PASSWORD}'.encode()).decode()}"
        status = self.server.failure or (200 if known else 401)
        body = json.dumps(self.server.answer(url.path.partition("mlflow/")[2], asked)) if status == 200 else "No"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")
    monkeypatch.setenv("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "false")
    monkeypatch.setattr(trackers, "_POLL_SECONDS", 0.05)
    with MlflowServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.failure = 503
        server.awake.set()
        server.shutdown()


def tracking(folder, *overrides):
    config, outputs = configure(*overrides), Outputs(folder)
    outputs.begin(config, step=10**6)
    start = SimpleNamespace(outputs=outputs, run=SimpleNamespace(id="one"), progress=SimpleNamespace(step=0))
    return trackers.tracked(config, start, None)


def write_steps(folder, steps):
    for step in steps:
        append_metrics(folder / "metrics.jsonl", {"step": step, "loss": 1 / step, "lr": 0.1})


def test_mlflow_gets_batches_and_each_line_once_through_an_outage(tmp_path, server, monkeypatch, capsys):
    write_steps(tmp_path, range(1, 1201))
    server.batches_until_failure = 1
    with monkeypatch.context() as patch:
        patch.setattr(trackers, "_END_SECONDS", 2)
        with tracking(tmp_path, "logger=mlflow", f"logger.uri={server.uri}"):
            pass
    assert 0 < len(server.steps("loss")) < 1200 and "app.sync" in capsys.readouterr().err

    with tracking(tmp_path, "logger=mlflow", f"logger.uri={server.uri}"):
        write_steps(tmp_path, [1201])
        server.failure = None
    assert server.steps("loss") == server.steps("lr") == list(range(1, 1202)) and len(server.batches) < 10
    assert server.run["info"]["status"] == "FINISHED" and "app.sync" not in capsys.readouterr().err


def test_an_option_that_names_a_secret_is_not_sent(tmp_path, server):
    own = ["objective._target_=own.py:Judged", "+objective.api_key=hunter2"]
    with tracking(tmp_path, "logger=mlflow", f"logger.uri={server.uri}", *own):
        write_steps(tmp_path, [1])
    assert {"key": "objective.api_key", "value": "***"} in server.held("params")
    assert "hunter2" not in str(server.batches)


def test_a_server_that_hangs_is_left_behind(tmp_path, server, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "_START_SECONDS", 0.1)
    monkeypatch.setattr(trackers, "_END_SECONDS", 0.1)
    server.awake.clear()
    with tracking(tmp_path, "logger=mlflow", f"logger.uri={server.uri}"):
        write_steps(tmp_path, [1])
    assert server.run is None and "app.sync" in capsys.readouterr().err


def test_a_wrong_or_hidden_password_is_refused_at_the_start(tmp_path, server):
    wrong = server.uri.replace(PASSWORD, "guessed")
    with pytest.raises(UserError, match="401") as error, tracking(tmp_path, "logger=mlflow", f"logger.uri={wrong}"):
        pass
    assert "guessed" not in str(error.value)
    with pytest.raises(UserError, match="Give logger.uri with the password"):
        trackers.require_tracker(Outputs(tmp_path).saved_config().logger)


@pytest.mark.parametrize("given_in", ["command", "recipe"])
def test_a_job_ends_without_its_server_and_the_advised_command_sends_the_rest(
    tmp_path, qwen, server, monkeypatch, capfd, given_in
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("app.report.charts._chart", lambda *_: "")  # drawing takes most of a tiny job's time
    monkeypatch.setattr(trackers, "_END_SECONDS", 0.2)
    server.failure = 503
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(f"logger:\n  name: mlflow\n  uri: {server.uri}\n")
    logger = f"logger=mlflow logger.uri={server.uri}" if given_in == "command" else f"+recipe={recipe}"
    settings = f"""train --multirun {logger} model.name_or_path={qwen} dataset.max_records=8 train.max_steps=2
        dataset.eval_split=train[:1] train.batch_size=2 train.show_answers=0 checkpoint.every=null output_dir=out"""
    monkeypatch.setattr(sys, "argv", settings.split())
    with in_this_process():
        runpy.run_module("app.train", run_name="__main__")
    said = capfd.readouterr()
    assert (tmp_path / "out/0/model").exists() and "503" in said.err and PASSWORD not in said.out + said.err
    assert [path for path in tmp_path.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()] == [
        recipe
    ]

    server.failure = None
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    advice = said.err.partition("run: python -m ")[2].partition("\n")[0]
    module, *arguments = shlex.split(advice.replace("***", PASSWORD))
    for _ in range(2):
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        runpy.run_module(module, run_name="__main__")
    assert server.steps("loss") == [1, 2] and server.steps("eval_loss") == [0, 2]
    assert server.run["info"]["status"] == "FINISHED" and "group" in {tag["key"] for tag in server.run["data"]["tags"]}
    assert PASSWORD not in json.dumps(server.batches) + capfd.readouterr().out


def test_a_tracker_gets_the_config_that_the_ranks_have_rewritten(tmp_path, server):
    with tracking(tmp_path, "logger=mlflow", f"logger.uri={server.uri}"):
        saved = yaml.safe_load((tmp_path / "config.yaml").read_text())
        saved["collator"]["layout"] = "bshd"
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(saved))
        write_steps(tmp_path, [1])
    assert {"key": "collator.layout", "value": "bshd"} in server.held("params")


def test_wandb_goes_offline_if_its_server_does_not_answer(tmp_path, monkeypatch, wandb_runs, capsys):
    import wandb

    def init(mode, real=wandb.init, **options):
        if mode != "offline":
            raise wandb.errors.CommError("Timed out")
        return real(mode=mode, **options)

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(tracker_clients, "_WANDB_START_SECONDS", 0)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "60")
    try:
        with tracking(tmp_path, "logger=wandb"):
            write_steps(tmp_path, [1, 2])
    finally:
        wandb.teardown()
    [folder] = tmp_path.glob("wandb/offline-run-*")
    assert wandb_runs(tmp_path)[0]["losses"] == [1, 0.5] and f"wandb sync {folder}" in capsys.readouterr().err


def test_a_sigterm_to_every_process_exits_143_and_wandb_has_each_step(tmp_path, qwen, wandb_runs):
    settings = f"model.name_or_path={qwen} train.max_steps=100000 logger=wandb train.show_answers=0 output_dir=."
    lines = tmp_path / "metrics.jsonl"
    options = {"cwd": tmp_path, "env": environment(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("train", *settings.split()), **options) as job:
        try:
            while job.poll() is None and not (lines.exists() and lines.read_text().count("grad_norm") > 10):
                time.sleep(0.1)
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGTERM)
            said = job.communicate(timeout=120)[1]
        finally:
            job.kill()
    assert job.returncode == 128 + signal.SIGTERM and "Traceback" not in said, said
    runs = wandb_runs(tmp_path)
    assert len({run["id"] for run in runs}) == 1
    assert sorted(loss for run in runs for loss in run["losses"]) == sorted(
        line["loss"] for line in metrics(tmp_path)[0]
    )
