"""python -m benchmarks.budgets: QLoRA's estimated memory on one small GPU, beside a count of live meta tensors."""

import argparse
import random
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch

from app.cli.composition import compose_config
from app.config.resolved import resolve
from app.launch.job import prepare_job
from app.messages import silenced
from app.planning.devices import find_device, planned_hardware
from app.planning.footprint import Footprint, RankLoad
from app.planning.planner import make_plan
from benchmarks.models import SHAPES, config_of, word_tokenizer
from benchmarks.trace.recorder import Recorder
from benchmarks.trace.step import record_step
from benchmarks.workloads import TEMPLATE, Record, chat, words, write_records

GB = 1e9 / 2**30
_TEMPLATE_TOKENS = 16


@dataclass(frozen=True)
class Budget:
    model: str
    tokens: int
    gib: float
    overrides: str = "lora.rank=16"

    def record(self, rng: random.Random) -> Record:
        """Nearly all of it is supervised, which is the worst case."""
        return chat(words(rng, 4, 0), words(rng, self.tokens - _TEMPLATE_TOKENS, 0))

    def settings(self) -> list[str]:
        own = f"model.quantize=nf4 train.device_memory={self.gib:.2f} dataset.max_length={self.tokens} {self.overrides}"
        return own.split()


BUDGETS = {
    "8b-4k": Budget("Qwen3-8B", 4096, 10),
    "8b-78k": Budget("Qwen3-8B", 78_000, 24 * GB),
    "llama-78k": Budget("Llama-3-8B", 78_000, 24 * GB),
    "30b-4k": Budget("Qwen3-30B-A3B", 4096, 24 * GB, "lora.rank=8 lora.experts=true optimizer=adamw8bit"),
}


def even_bounds(ends: torch.Tensor, rows: int) -> list[int]:
    """Meta tensors have no routing to read."""
    return [rows * at // len(ends) for at in range(len(ends) + 1)]


def row(budget: Budget, folder: Path, **sizes_changed: int) -> list[str]:
    config_of(SHAPES[budget.model] | sizes_changed).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    (folder / "template.jinja").write_text(TEMPLATE)
    rng = random.Random(0)
    write_records(folder / "data.jsonl", (budget.record(rng) for _ in range(2)))
    settings = f"""model.name_or_path={folder} dataset=chat dataset.path={folder}/data.jsonl dataset.cache_dir={folder}
        dataset.chat_template={folder}/template.jinja train.dry_run=true train.compile=false"""
    given = compose_config([*settings.split(), *budget.settings()], str(folder))
    job = prepare_job(resolve(given, planned_hardware(given)))
    plan = make_plan(job, find_device(given.train, 1), job.config.batches, 1)
    memory = plan.execution.memory
    job = replace(job, execution=replace(plan.execution, cheaper=()))
    footprint, recorder = Footprint(job, "cuda"), Recorder()
    with (
        mock.patch("app.model.experts.function.row_bounds", even_bounds),
        mock.patch("app.training.adam8bit.AdamW8bit._update", lambda *_: None),  # compiled, it works in place
    ):
        work = record_step(job, recorder)
    parts = footprint.memory(RankLoad.of(work.passes), memory)
    chosen = {"checkpointing": memory.activation_checkpointing, "offloading": memory.offload, "tiling": memory.tiled}
    sizes = (plan.need, sum(parts.values()), recorder.peak_bytes + parts["runtime"])
    return [
        f"{budget.model}, {budget.tokens:,} tokens",
        f"{budget.gib:.1f}",
        ", ".join(name for name, on in chosen.items() if on),
        *(f"{size / 2**30:.1f}" for size in sizes),
        ", ".join(f"{use} {size / 2**30:.1f}" for use, size in parts.items() if size >= 0.05 * 2**30),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    columns = ["Job", "GiB", "Chosen", "Planned peak", "Estimated step", "Counted step", "The estimate's parts"]
    names = parser.parse_args().only
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder, silenced():
            cells = row(BUDGETS[name], Path(folder))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
