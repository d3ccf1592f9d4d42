"""Ranks and commands that fork from a server which has done the imports, and so start in a fraction of a second."""

import json
import multiprocessing
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

FORKED = multiprocessing.get_context("forkserver")
FORKED.set_forkserver_preload(["tests.preloaded"])
SECONDS = 900


def rank_variables(ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    owns = [shared | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {} for rank in range(ranks)]
    return [dict(os.environ) | {name: str(value) for name, value in own.items()} for own in owns]


def _become(variables, cwd):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)


def _run_module(module, arguments, variables, cwd, logs):
    _become(variables, cwd)
    for stream, path in enumerate(logs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = [module, *(str(os.getppid()) if word is None else word for word in arguments)]
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def run_modules(module, arguments, environments, cwd):
    """Run `python -m module` in each environment until all end or one fails. An argument of None is the parent's id."""
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        calls = [(module, arguments, own, cwd, (out.name, err.name)) for own in environments]
        running, status = [FORKED.Process(target=_run_module, args=call) for call in calls], 0
        for process in running:
            process.start()
        while running and not status:
            ended = wait([process.sentinel for process in running], SECONDS)
            process = next((process for process in running if process.sentinel in ended), running[0])
            process.join(1 if not ended else None)
            status = 124 if process.exitcode is None else process.exitcode
            running = [other for other in running if other.exitcode is None or other is not process]
        for process in running:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(module, status, out.read(), err.read())


def fork_ranks(arguments):
    """This takes the place of Accelerate's launcher."""
    ranks = json.loads(Path(arguments[1]).read_text())["num_processes"]
    module, folder, _ = arguments[arguments.index("--module") + 1 :]
    result = run_modules(module, [folder, None], rank_variables(ranks), os.getcwd())
    print(result.stdout, end="")
    print(result.stderr, end="", file=sys.stderr)
    result.check_returncode()


def _serve(connection, variables, cwd):
    _become(variables, cwd)
    while call := connection.recv_bytes():
        try:
            function, arguments = pickle.loads(call)
            connection.send_bytes(pickle.dumps((function(*arguments), None)))
        except BaseException:
            connection.send_bytes(pickle.dumps((None, traceback.format_exc())))


class Ranks:
    """These processes stay, and each runs every function that it is sent."""

    def __init__(self, count, preloaded):
        context, self._ranks = FORKED if preloaded else multiprocessing.get_context("spawn"), {}
        for variables in rank_variables(count):
            ours, theirs = context.Pipe()
            self._ranks[ours] = context.Process(target=_serve, args=(theirs, variables, os.getcwd()))
            self._ranks[ours].start()

    @property
    def are_running(self):
        return bool(self._ranks)

    def call(self, function, *arguments):
        """Return each rank's result. After a failure, all ranks are ended, since the others may wait for ever."""
        results = {}
        try:
            for connection in self._ranks:
                connection.send_bytes(pickle.dumps((function, arguments)))
            while waiting := [connection for connection in self._ranks if connection not in results]:
                [connection, *_] = wait(waiting, SECONDS)
                results[connection], failure = pickle.loads(connection.recv_bytes())
                assert failure is None, failure
        except BaseException:
            self.end()
            raise
        return [results[connection] for connection in self._ranks]

    def end(self):
        for process in self._ranks.values():
            process.kill()
            process.join()
        self._ranks = {}
