"""Run either trainer, in a process of its own, on the same tokens and with the same optimizer."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from benchmarks.flops import needed_flops
from benchmarks.workloads import Workload

LR, DPO_LR = 2e-5, 1e-6
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Result:
    losses: list[float]
    seconds: list[float]
    """Of each step after the warm-up."""
    peak_bytes: int
    """On the GPU if one was used, and otherwise resident in the largest process."""


def run_process(arguments: list[str], log: Path, environment: dict[str, str] | None = None) -> int:
    """Run `python -m …`. Returns the peak resident bytes of the largest process that it started."""
    log.parent.mkdir(exist_ok=True)
    with log.open("w") as file:
        command = [sys.executable, "-m", *arguments]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | (environment or {}))
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{log.read_text()[-3000:]}\n{arguments[0]} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Trial:
    """One model and one workload. Spanloom chooses its own micro-batches. `steps` leaves out the warm-up step."""

    def __init__(
        self,
        folder: Path,
        model: str,
        workload: Workload,
        dataset: dict[str, Any],
        bf16: bool = False,
        teacher: str | None = None,
    ) -> None:
        self.folder, self.model, self.workload, self.bf16 = folder, model, workload, bf16
        self.teacher = teacher
        self.lr = LR if workload.kind == "chat" else DPO_LR
        config = {
            "defaults": ["schema", "_self_"],
            "hydra": {"run": {"dir": str(folder)}, "output_subdir": None},
            "model": {"name_or_path": model},
            "dataset": dataset,
            "objective": {"name": workload.objective, "options": {"teacher": teacher} if teacher else {}},
            "optimizer": {"lr": self.lr, "schedule": "constant", "warmup_steps": 0},
            "parallel": {"dp": 1},
            "checkpoint": {"every": None},
            "train": {"batch_size": workload.records, "shuffle": False, "show_answers": 0},
        }
        (folder / "trial.yaml").write_text(json.dumps(config))
        self._config = [
            f"--config-path={folder}",
            "--config-name=trial",
            f"train.precision={'bf16' if bf16 else 'fp32'}",
        ]
        self._dump = folder / "dump.jsonl"
        run_process(["app.preview", *self._config, f"preview.dump={self._dump}"], folder / "log")
        samples = [json.loads(line) for line in self._dump.read_text().splitlines()]
        records = [list(own) for _, own in itertools.groupby(samples, lambda s: (s.get("source"), s["record"]))]
        size = workload.records
        steps = [list(itertools.chain(*records[at : at + size])) for at in range(0, len(records), size)]
        self.steps, self._step_sizes = steps[1:], [len(step) for step in steps]

    def spanloom(self, steps: int, *overrides: str) -> Result:
        out = tempfile.mkdtemp(dir=self.folder)
        for cached in self.folder.glob("cache/reference-*"):
            cached.unlink()
        result = self._measure(
            ["app.train", *self._config, f"output_dir={out}", f"train.max_steps={steps + 1}", *overrides], out
        )
        return self._with_reference_pass(result) if self.workload.objective in ("dpo", "kto") else result

    def baseline(
        self,
        steps: int,
        batch: int,
        recompute: bool = False,
        trl: bool = True,
        environment: dict[str, str] | None = None,
    ) -> Result:
        out = tempfile.mkdtemp(dir=self.folder)
        spec = {
            "model": self.model,
            "dump": str(self._dump),
            "folder": out,
            "lr": self.lr,
            "bf16": self.bf16,
            "trl": trl,
        }
        spec |= {"step_sizes": self._step_sizes[: steps + 1], "batch": batch, "recompute": recompute}
        spec |= {"objective": self.workload.objective, "teacher": self.teacher}
        is_kto = self.workload.objective == "kto"
        if is_kto:  # both trainers cut a mismatched prompt and answer at this length
            spec["settings"] = {"max_length": self.workload.max_length}
        result = self._measure(["benchmarks.baseline", json.dumps(spec)], out, environment)
        return self._with_reference_pass(result) if is_kto else result

    def _with_reference_pass(self, result: Result) -> Result:
        """The last run's reference pass came before step 1. Its time is added to the steps', by their tokens."""
        [before] = re.findall(r"log-probabilities took ([\d.]+) s", (self.folder / "log").read_text())
        per_token = float(before) / sum(map(self.tokens, range(len(result.seconds))))
        return replace(result, seconds=[s + per_token * self.tokens(at) for at, s in enumerate(result.seconds)])

    def tokens(self, step: int) -> int:
        return sum(len(sample["input_ids"]) for sample in self.steps[step])

    def needed_flops(self, step: int) -> float:
        samples = [(sample["input_ids"], sample["labels"]) for sample in self.steps[step]]
        flops = needed_flops(AutoConfig.from_pretrained(self.model), samples)
        return flops * 4 / 3 if self.workload.paired else flops  # the reference is one more forward pass

    def _measure(self, arguments: list[str], out: str, environment: dict[str, str] | None = None) -> Result:
        resident = run_process(arguments, self.folder / "log", environment)
        lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
        shutil.rmtree(out)
        peak = lines[-1].get("peak_gpu_bytes", resident)
        return Result([line["loss"] for line in lines], [line["seconds"] for line in lines[1:]], peak)


def loss_gap(one: Result, other: Result) -> float:
    return max(abs(a - b) for a, b in zip(one.losses, other.losses, strict=False))
