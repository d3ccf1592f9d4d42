"""Several machines and other launchers, all on the loopback interface."""

import socket
import subprocess
import sys

import pytest
import torch

from app.config import ParallelConfig
from app.config.resolved import resolve
from app.config.topology import Hardware
from app.launch.cluster import ClusterEnv, locate
from app.messages import UserError
from tests.helpers import command, configure, environment, exported, metrics, train

SETTINGS = """dataset.eval_split='train[:4]' train.batch_size=6 train.max_steps=3 collator.max_tokens=128
    optimizer.lr=1e-3 optimizer.eps=1e-5 train.show_answers=0"""
SLURM = {"SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1", "SLURM_LOCALID": "0", "MASTER_ADDR": "first"}
TORCHRUN = {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
TORCHRUN |= {"MASTER_ADDR": "first", "MASTER_PORT": "7"}
KUBEFLOW = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "first", "MASTER_PORT": "7"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, qwen):
    train(out := tmp_path_factory.mktemp("alone"), f"model.name_or_path={qwen}", SETTINGS)
    return out


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def together(cwd, *commands):
    """Each one's status and output."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    jobs = [subprocess.Popen(words, cwd=cwd, env=environment(**variables), **pipes) for words, variables in commands]
    try:
        return [(job.communicate(timeout=300)[0], job.returncode) for job in jobs]
    finally:
        for job in jobs:
            job.kill()


def assert_same_run(out, alone):
    for key in ("step", "loss", "grad_norm"):
        found, expected = ([line[key] for line in metrics(folder)[0]] for folder in (out, alone))
        assert found == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(exported(out / "model"), exported(alone / "model"))


@pytest.mark.long
def test_two_launchers_join_with_shards_within_each_and_copies_across(tmp_path, qwen, alone, port):
    layout = f"""model.name_or_path={qwen} parallel.cp=2 parallel.shard=true parallel.shard_within_machine=true
        parallel.machines=2 parallel.address=127.0.0.1:{port} {SETTINGS}""".split()
    # As with the default folder, which each machine names by its own clock: the first machine's counts.
    machines = [(command("train", *layout, f"parallel.machine_rank={n}", f"output_dir=out{n}"), {}) for n in (0, 1)]
    results = together(tmp_path, *machines)
    assert [status for _, status in results] == [0, 0], results
    assert "dp 2 x cp 2" in results[0][0] and not (tmp_path / "out1").exists()
    assert_same_run(tmp_path / "out0", alone)


@pytest.mark.long
def test_under_torchrun_each_process_is_one_rank(tmp_path, qwen, alone, port):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    arguments = ["--master-addr=127.0.0.1", "-m", "app.train", f"model.name_or_path={qwen}", "output_dir=out"]
    [(said, status)] = together(tmp_path, ([*torchrun, *arguments, *SETTINGS.split()], {}))
    assert status == 0, said
    assert said.count("Training: ") == said.count("dp 2 x cp 1") == said.count("The model is in") == 1
    assert_same_run(tmp_path / "out", alone)


@pytest.mark.long
def test_kubeflows_pods_make_one_run(tmp_path, qwen, alone, port):
    def pod(number):
        variables = KUBEFLOW | {"RANK": str(number), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        return command("train", f"model.name_or_path={qwen}", "output_dir=out", *SETTINGS.split()), variables

    results = together(tmp_path, pod(0), pod(1))
    assert [status for _, status in results] == [0, 0] and "dp 2 x cp 1" in results[0][0], results
    assert_same_run(tmp_path / "out", alone)


@pytest.mark.long
def test_slurm_tasks_that_were_given_different_jobs_say_how(tmp_path, qwen, port):
    def task(number):
        slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_NODEID": "0"}
        slurm |= {"SLURM_LOCALID": str(number), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        return command("train", f"model.name_or_path={qwen}", f"train.seed={number}", "output_dir=out"), slurm

    for said, status in together(tmp_path, task(0), task(1)):
        assert status == 1 and "train.seed (was 0, is 1)" in said and "Traceback" not in said


@pytest.mark.parametrize(
    ("settings", "variables", "expected"),
    [
        ({}, {}, ClusterEnv()),
        ({}, {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, ClusterEnv()),  # a batch script, no srun
        ({}, SLURM | {"SLURM_STEP_NUM_TASKS": "2"}, ClusterEnv(2, 1, "first", 29500)),
        ({"address": "a:9"}, SLURM | {"SLURM_STEP_NUM_TASKS": "8"}, ClusterEnv(2, 1, "a", 9, 0, 4)),
        ({"machines": 1}, SLURM | {"SLURM_STEP_NUM_TASKS": "8"}, ClusterEnv()),
        ({}, SLURM | {"SLURM_STEP_NUM_TASKS": "2"} | TORCHRUN, ClusterEnv(2, 1, "first", 7, 1, 4)),
        ({}, KUBEFLOW, ClusterEnv(2, 1, "first", 7)),
        ({}, KUBEFLOW | {"WORLD_SIZE": "16", "PET_NNODES": "2", "PET_NODE_RANK": "1"}, ClusterEnv(2, 1, "first", 7)),
        ({}, KUBEFLOW | {"RANK": "0", "WORLD_SIZE": "1"}, ClusterEnv()),
        ({"machines": 3, "machine_rank": 2, "address": "a"}, {}, ClusterEnv(3, 2, "a", 29500)),
    ],
)
def test_a_process_finds_its_place(settings, variables, expected):
    assert locate(ParallelConfig(**settings), variables) == expected


@pytest.mark.parametrize(
    ("overrides", "variables", "message"),
    [
        ("parallel.machines=2 parallel.address=a", {}, "parallel.machine_rank=0"),
        ("parallel.machines=2 parallel.machine_rank=0", {}, "parallel.address="),
        ("parallel.address=a:b", {}, "HOST:PORT"),
        ("parallel.machines=2 parallel.machine_rank=0 parallel.address=a parallel.dp=1", {}, "parallel.dp=2"),
        ("parallel.cp=8", TORCHRUN, "CP group cannot span nodes"),
        ("", KUBEFLOW | {"PET_NNODES": "2:4"}, "fixed number of nodes"),
        ("", {"RANK": "1", "WORLD_SIZE": "2"}, "parallel.address="),
        ("parallel.dp=2", TORCHRUN, "parallel.dp=8"),
        ("parallel.machines=4", TORCHRUN, "parallel.machines=null"),
    ],
)
def test_a_layout_that_does_not_fit_the_machines_is_refused(overrides, variables, message):
    config = configure(*overrides.split())
    with pytest.raises(UserError, match=message):
        cluster = locate(config.parallel, variables)
        resolve(config, Hardware(nodes=cluster.nodes, started_ranks=cluster.local_ranks or None))


def test_slurm_jobs_that_share_a_node_meet_at_different_ports():
    def port(job, step=0, task=0, **more):
        own = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": step, "SLURM_LOCALID": task, "SLURM_STEP_NUM_TASKS": 4, **more}
        return locate(ParallelConfig(), SLURM | {name: str(value) for name, value in own.items()}).port

    assert len({port(job, step) for job in range(7_000_000, 7_000_100) for step in range(3)}) == 300
    assert port(17) == port(17, task=1) and port(17, MASTER_PORT=1234) == 1234
