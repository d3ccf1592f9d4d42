"""python -m benchmarks.drill: break a run in every way at hand, and see that it ends as an unbroken one does."""

import argparse
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from benchmarks.models import save_model
from benchmarks.workloads import TEMPLATE, chat, words, write_records

PROMPT_SECONDS = 30
"""How long a broken run may take to end."""
_PATIENCE_SECONDS = 300
_SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 64}
_SHAPE |= {"hidden_size": 128, "intermediate_size": 512}


class DrillFailure(Exception):
    pass


@dataclass
class Drill:
    """One run, with dropout, that saves every second step and is started again after each fault."""

    folder: Path
    steps: int
    layout: list[str]
    rng: random.Random
    counts: Counter[str] = field(default_factory=Counter)
    slowest_end: float = 0.0
    _expected: str = ""
    """What the next start must say."""
    _start_seconds: float = 10.0

    def __post_init__(self) -> None:
        self.out = self.folder / "broken"
        save_model(self.folder / "model", _SHAPE)
        (self.folder / "template.jinja").write_text(TEMPLATE)
        write_records(self.folder / "data.jsonl", (chat(words(self.rng, 6), words(self.rng, 12)) for _ in range(30)))

    def kill(self, victims: str, during_save: bool) -> None:
        """SIGKILL for the `launcher`, one `rank` or `all`: at a random moment, or once a save is under way."""
        job = self._start_and_advance()
        if during_save:
            self._await(job, lambda: any(self.out.glob("checkpoints/*.partial/*")))
        else:
            time.sleep(self.rng.uniform(0, 0.15))
        launcher = psutil.Process(job.pid)
        ranks = launcher.children()
        for process in {"launcher": [launcher], "rank": [self.rng.choice(ranks)], "all": [*ranks, launcher]}[victims]:
            process.send_signal(signal.SIGKILL)
        self._end(job, "A rank was killed" if victims == "rank" else "")
        self.counts[f"SIGKILL for {victims}"] += 1
        self.counts["kills that left a checkpoint half written"] += any(self.out.glob("checkpoints/*.partial"))

    def kill_at_start(self) -> None:
        """While it imports, chooses a checkpoint or loads."""
        job = self._start(self.out)
        time.sleep(self.rng.uniform(0.2, 0.8) * self._start_seconds)
        job.kill()
        self._end(job, "")
        self.counts["SIGKILL for launcher, during the start"] += 1

    def terminate(self, number: signal.Signals) -> None:
        job = self._start_and_advance()
        os.killpg(job.pid, number)  # as a terminal does
        self._end(job, "Saved after step")
        if job.returncode != 128 + number or self._checkpoints()[-1].name != f"step-{self._last_step():08d}":
            raise DrillFailure(f"{number.name} did not save the last step, or gave the status {job.returncode}")
        self.counts[number.name] += 1

    def cut_checkpoint(self) -> None:
        """The next start must say so, and go back to the checkpoint before."""
        victim = self.rng.choice(sorted(self._checkpoints()[-1].iterdir()))
        os.truncate(victim, self.rng.randrange(victim.stat().st_size))
        self._expected = "is damaged"
        self.counts["checkpoint file cut short"] += 1

    def fill_disk(self) -> None:
        """Takes all the room on the folder's file system if that is small, and otherwise limits a file's size."""
        job, ballast = self._start_and_advance(), self.folder / "ballast"
        if (free := shutil.disk_usage(self.folder).free) < 2**30:
            with ballast.open("wb", buffering=0) as file:
                while free > 2**16 and file.write(bytes(min(free, 2**20))):
                    free = shutil.disk_usage(self.folder).free - 2**20
            self.counts["disk filled"] += 1
        else:
            for rank in psutil.Process(job.pid).children():
                rank.rlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))
            self.counts["file size limited"] += 1
        self._end(job, "Make room")
        ballast.unlink(missing_ok=True)

    def finish(self) -> None:
        """The broken run's weights and metrics must be the unbroken run's, bit for bit."""
        results = []
        for out in (self.out, self.folder / "unbroken"):
            job = self._start(out)
            said = job.communicate(timeout=_PATIENCE_SECONDS)[0]
            if job.returncode or (out == self.out and self._expected not in said):
                raise DrillFailure(said)
            lines = [json.loads(line) | {"seconds": 0} for line in (out / "metrics.jsonl").read_text().splitlines()]
            results.append((lines, load_file(out / "model" / "model.safetensors")))
        (lines, weights), (expected_lines, expected) = results
        if lines != expected_lines or len(lines) != self.steps:
            raise DrillFailure("the metrics differ from the unbroken run's")
        if weights.keys() != expected.keys() or not all(torch.equal(weights[k], expected[k]) for k in expected):
            raise DrillFailure("the weights differ from the unbroken run's")

    def _start(self, out: Path) -> subprocess.Popen[str]:
        settings = f"""model.name_or_path={self.folder}/model +model.config.attention_dropout=0.1 dataset=chat
            dataset.path={self.folder}/data.jsonl dataset.chat_template={self.folder}/template.jinja
            dataset.cache_dir={self.folder}/cache train.batch_size=4 train.max_steps={self.steps} optimizer.lr=1e-3
            train.show_answers=0 checkpoint.every=2 output_dir={out} hydra.run.dir={self.folder}/hydra"""
        command = [sys.executable, "-m", "app.train", *settings.split(), *self.layout]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, **pipes, text=True, start_new_session=True)

    def _start_and_advance(self) -> subprocess.Popen[str]:
        """Returns once the run is further than it has ever been, and has two checkpoints."""
        reached, began, job = self._last_step(), time.monotonic(), self._start(self.out)
        self._await(job, lambda: self._last_step() > reached and len(self._checkpoints()) > 1)
        self._start_seconds = time.monotonic() - began
        return job

    def _await(self, job: subprocess.Popen[str], condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if job.poll() is not None or time.monotonic() > deadline:
                job.kill()
                raise DrillFailure(f"the run did not carry on:\n{job.communicate()[0]}")
            time.sleep(0.01)

    def _end(self, job: subprocess.Popen[str], message: str) -> None:
        began = time.monotonic()
        said = job.communicate(timeout=PROMPT_SECONDS)[0]  # returns only when no process holds the pipe
        self.slowest_end = max(self.slowest_end, time.monotonic() - began)
        if not job.returncode or "Traceback" in said or message not in said or self._expected not in said:
            raise DrillFailure(f"expected a failure with '{message}' and '{self._expected}':\n{said}")
        self._expected = ""

    def _last_step(self) -> int:
        metrics = self.out / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def _checkpoints(self) -> list[Path]:
        return sorted(self.out.glob("checkpoints/step-*[0-9]"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to work; on a file system with under 1 GiB free, that is truly filled")
    parser.add_argument("layout", nargs="*", help="overrides, such as parallel.dp=2 parallel.shard=true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rng = random.Random(options.seed)
        drill = Drill(Path(folder), 12 * options.kills + 60, options.layout, rng)
        for number in range(options.kills):
            if number % 10 == 9:
                drill.kill_at_start()
            else:
                drill.kill(rng.choice(["launcher", "rank", "all"]), during_save=number % 3 == 0)
        drill.terminate(signal.SIGINT)
        drill.cut_checkpoint()
        drill.fill_disk()
        drill.terminate(signal.SIGTERM)
        drill.finish()
    for fault, count in sorted(drill.counts.items()):
        print(f"{count:3} x {fault}")
    print(f"Each broken run ended within {drill.slowest_end:.1f} s. Weights and metrics equal the unbroken run's.")


if __name__ == "__main__":
    main()
