"""What a case works with: saved models, generated records and the training command."""

import json
import random
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from filelock import FileLock

from app.model.kernels.candidates import is_installed
from benchmarks.models import SHAPES, Shape, save_model
from benchmarks.runs import run_process
from benchmarks.workloads import Workload, write_records

# Real head sizes, so that the kernels are those of a large model.
_SMALL = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 4096}
_SMALL |= {"hidden_size": 256, "intermediate_size": 512}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_SHAPES: dict[str, Shape] = SHAPES | {"small": _SMALL, "small-moe": _SMALL | _EXPERTS}
_SHAPES["1.7B-layers"] = SHAPES["Qwen3-1.7B"] | {"num_hidden_layers": 2, "vocab_size": 4096}
_REHEARSAL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
_REHEARSAL |= {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64}
_REHEARSAL_RECORDS = 2


class Skipped(Exception):
    """The machine lacks what the case needs."""


class Report(NamedTuple):
    text: str
    figures: dict[str, Any]


def require_package(name: str) -> None:
    if not is_installed(name):
        raise Skipped(f"It needs {name}.")


@dataclass(frozen=True)
class Run:
    """A training command that has ended well."""

    folder: Path
    log: str

    @property
    def steps(self) -> list[dict[str, float]]:
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if "loss" in line]

    @property
    def routes(self) -> dict[str, Any]:
        return yaml.safe_load((self.folder / "config.yaml").read_text())["routes"]

    def series(self, name: str) -> list[float]:
        return [step[name] for step in self.steps]

    def line(self, start: str) -> str:
        """The first line of the log that has this text, from there on."""
        assert start in self.log, f"{self.log[-2000:]}\nThe command did not say {start!r}."
        return self.log[self.log.index(start) :].splitlines()[0]


@dataclass(frozen=True)
class Bench:
    folder: Path
    results: Path
    rehearsal: bool
    steps: int
    peak_flops: float
    trl: bool
    overrides: tuple[str, ...]
    models: Path | None = None
    """Where the cases share their saved models, if not in `folder`."""

    def inside(self, folder: Path) -> "Bench":
        return replace(self, folder=folder, models=self.folder)

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

    @property
    def waiting_file(self) -> Path:
        return self.folder / "waiting"

    def wait_for_card(self) -> None:
        """Return once no other case is at work. The card is then this case's alone, until it ends."""
        self.waiting_file.touch()
        while self.waiting_file.exists():
            time.sleep(0.05)

    def figures_of(self, case: str) -> dict[str, Any] | None:
        """Return the newest figures of a case that has passed."""
        lines = map(json.loads, self.results.read_text().splitlines() if self.results.exists() else [])
        return next(reversed([line["figures"] for line in lines if line["case"] == case and "figures" in line]), None)

    def shape(self, name: str) -> Shape:
        return _SHAPES[name] | (_REHEARSAL if self.rehearsal else {})

    def model(self, name: str) -> str:
        """The folder of a model of this shape, saved in bf16 as a vendor would."""
        folder = (self.models or self.folder) / name
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                unfinished = Path(tempfile.mkdtemp(dir=self.folder))
                save_model(unfinished, self.shape(name))
                unfinished.rename(folder)
        return str(folder)

    def sized(self, workload: Workload) -> Workload:
        return replace(workload, records=_REHEARSAL_RECORDS) if self.rehearsal else workload

    def records(self, workload: Workload, steps: int) -> Path:
        rng = random.Random(0)
        records = (workload.look_alike(rng) for _ in range(steps * workload.records))
        return write_records(Path(tempfile.mkdtemp(dir=self.folder)) / "records.jsonl", records)

    def settings(self, model: str, workload: Workload, steps: int) -> list[str]:
        """The overrides that name a model, and generated data for this many steps."""
        workload = self.sized(workload)
        return [
            f"model.name_or_path={self.model(model)}",
            f"dataset={'preference' if workload.paired else 'chat'}",
            f"dataset.path={self.records(workload, steps)}",
            f"dataset.max_length={workload.max_length}",
            f"dataset.cache_dir={self.folder / 'cache'}",
            f"train.batch_size={workload.records}",
            *([] if torch.cuda.is_available() else ["train.precision=bf16"]),
        ]

    def train(self, *overrides: str, folder: Path | None = None) -> Run:
        """`python -m app.train +recipe=qwen_thd`."""
        folder = folder or Path(tempfile.mkdtemp(dir=self.folder))
        places = [f"output_dir={folder}", f"hydra.run.dir={folder}"]
        run_process(["app.train", "+recipe=qwen_thd", *places, *overrides, *self.overrides], self.folder / "train/log")
        return Run(folder, (self.folder / "train/log").read_text())
