"""Start a node's ranks through Accelerate's launcher, pass on a request to stop, and report the first failure."""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread, current_thread, main_thread
from typing import Any

import torch
from accelerate.commands.launch import launch_command, launch_command_parser
from accelerate.utils import patch_environment
from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from app.config.topology import Topology
from app.launch.cluster import ClusterEnv
from app.messages import Stopped, UserError, first_line, say
from app.training.job import FAILURE_FILE, JOB_FILE, STOP_FILE, STOP_SIGNALS, post

# Left alone, glibc hands each large tensor back to the kernel, and faults its pages in again at the next step.
CPU_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
CPU_ALLOCATOR["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # the heap then grows in huge pages, with far fewer faults
# Sharding is chosen to save memory, and FSDP's buffers would leave such a heap half as large again.
_LEAN_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**18)}


def launch(
    payload: Any,
    topology: Topology,
    module: str = "app.training.rank",
    cluster: ClusterEnv | None = None,
    saves: bool = True,
) -> int:
    """Run `python -m module` for this node's share of the ranks, and return the signal that stopped them, or 0.

    If `saves` is false, the ranks have nothing to save, and a signal ends them at once.
    """
    cluster, ranks = cluster or ClusterEnv(), topology.world_size
    with tempfile.TemporaryDirectory(prefix="spanloom-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / JOB_FILE).write_bytes(pickle.dumps(payload))
        # A file of our own keeps the user's default Accelerate config out. MULTI_GPU is also what
        # starts several CPU ranks: `--cpu` would silently start one.
        settings = {
            "compute_environment": "LOCAL_MACHINE",
            "distributed_type": "MULTI_GPU" if ranks > 1 else "NO",
            "num_processes": ranks,
            "num_machines": cluster.nodes,
            "machine_rank": cluster.node_rank,
            "main_process_ip": cluster.host,
            "main_process_port": cluster.port,
            "rdzv_backend": "static",
            "same_network": True,
            "mixed_precision": "no",
        }
        (folder / "accelerate.json").write_text(json.dumps(settings))
        options = ["--config_file", str(folder / "accelerate.json"), "--rdzv_conf", f"timeout={topology.timeout}"]
        # The agent would report every rank that it stops.
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        if cluster.nodes > 1:
            address = f"{cluster.host}:{cluster.port}"
            say(f"Node {cluster.node_rank} of {cluster.nodes} is waiting for the others at {address}.")
        try:
            with patch_environment(**_environment(topology, cluster)), _asking_to_stop(folder / STOP_FILE, saves):
                _run_apart([*options, "--module", module, name, str(os.getpid())])
        except ChildFailedError as error:
            raise _failure(folder, [failure.exitcode for failure in error.failures.values()]) from None
        except subprocess.CalledProcessError as error:
            raise _failure(folder, [error.returncode]) from None
        except (DistError, ConnectionError) as error:
            raise UserError(
                f"The nodes could not connect at {cluster.host}:{cluster.port}: {first_line(error)}\n"
                "Check that each one started, that parallel.address names a free port on node 0, and that "
                "parallel.timeout is long enough."
            ) from None
        return int((folder / STOP_FILE).read_bytes()) if (folder / STOP_FILE).exists() else 0


def _environment(topology: Topology, cluster: ClusterEnv) -> dict[str, str]:
    """Return the ranks' environment variables. What the user has set wins over the defaults."""
    threads = max(torch.get_num_threads() * cluster.nodes // topology.world_size, 1)
    defaults = {"OMP_NUM_THREADS": str(threads)} | cluster.network_defaults()
    if not torch.cuda.is_available():
        defaults |= _LEAN_ALLOCATOR if topology.sharded else CPU_ALLOCATOR
    # The ranks must import what this process does. `python -m` would put their working folder first, and the
    # user's project may have an `app` package of its own.
    paths = [str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path)]
    imports = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
    return {key: os.environ.get(key, value) for key, value in defaults.items()} | imports


def _run_apart(arguments: list[str]) -> None:
    """Launch on another thread: on the main one, torch's agent would take signals, and kill ranks 30 seconds later."""
    outcome: Future[None] = Future()

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the ranks inherit this mask while they import
        try:
            outcome.set_result(launch_command(launch_command_parser().parse_args(arguments)))
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    while True:
        with suppress(TimeoutError):
            outcome.exception(timeout=0.2)  # a signal that another thread took is handled only between waits
            return outcome.result()


@contextmanager
def _asking_to_stop(stop: Path, saves: bool) -> Iterator[None]:
    """A signal asks the ranks to save and end. After that, Ctrl-C ends them at once."""
    asked = False

    def ask(number: int, _: object) -> None:
        nonlocal asked
        if not saves or (asked and number == signal.SIGINT):
            raise Stopped(number)
        if not asked:
            post(stop, str(number))
            os.write(2, b"\nFinishing this step and saving. To stop at once, without saving, press Ctrl-C.\n")
        asked = True

    numbers = STOP_SIGNALS if current_thread() is main_thread() else ()  # no other thread may set a handler
    handlers = {number: signal.signal(number, ask) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _failure(folder: Path, exit_codes: list[int]) -> UserError:
    # A killed rank leaves no message, and the others only see it vanish. SIGTERM is how they are stopped.
    killed = [-code for code in exit_codes if code < 0 and code != -signal.SIGTERM]
    if signal.SIGKILL in killed:
        return UserError(
            "A rank was killed (SIGKILL), most often for lack of host memory. "
            "Lower collator.max_tokens, or add train.activation_checkpointing=true. "
            "The same output_dir resumes from the newest checkpoint."
        )
    # NCCL's watchdog aborts a rank whose peer has failed, so the peer's own message says more.
    if set(killed) <= {signal.SIGABRT} and (folder / FAILURE_FILE).exists():
        return UserError((folder / FAILURE_FILE).read_text(encoding="utf-8"))
    if signal.SIGABRT in killed and torch.cuda.device_count():
        return UserError(
            "A rank was aborted (SIGABRT). NCCL does that when a collective has waited for parallel.timeout seconds, "
            "or has lost another rank; its log above says which. Look for a rank that hung or ended, on every "
            "node, or raise parallel.timeout. The same output_dir resumes from the newest checkpoint."
        )
    code = -killed[0] if killed else exit_codes[0]
    return UserError(f"A rank ended with {signal.Signals(-code).name if code < 0 else f'status {code}'}.")
