"""python -m benchmarks.loading: a rank's peak memory as it loads, saves and exports, and a save's pause."""

import json
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from app import api
from app.checkpoint.export import Exporter
from app.checkpoint.fingerprint import RunFingerprint
from app.checkpoint.manifest import Progress, Run
from app.checkpoint.outputs import Outputs
from app.checkpoint.resume import StartState
from app.checkpoint.saver import Saver
from app.checkpoint.state import TrainState
from app.checkpoint.values import LiveValues
from app.config import Config, ModelConfig, ParallelConfig
from app.config.resolved import ResolvedConfig, resolve
from app.launch.launcher import launch
from app.model.vocabulary import NewTokens
from app.parallel.mesh import Mesh
from app.training.build import build_engine
from app.training.engine import Engine
from app.training.job import Setup
from app.training.optimizer import build_optimizer
from app.training.rank import run_rank
from benchmarks.models import SHAPES, save_model
from benchmarks.workloads import chat, words, write_records


def peak_mib() -> float:
    """Of this process. Unlike `getrusage`, this does not start from the peak of the process that forked it."""
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines["VmHWM"].split()[0]) / 1024


def measure(job: tuple[ResolvedConfig, Path]) -> None:
    config, folder = job
    mesh = Mesh.join(config.topology)
    figures = {"Before loading": peak_mib()}
    engine = build_engine(Setup.of(config), mesh, 0)
    figures["Loaded"] = peak_mib()
    tokenizer = AutoTokenizer.from_pretrained(config.model.base.name_or_path)
    Exporter(LiveValues(engine.model), engine.setup.model, 0, tokenizer, [], NewTokens()).whole(
        Path(tempfile.mkdtemp(dir=folder)) if mesh.is_main else None
    )
    figures["Exported"] = peak_mib()
    if not config.topology.sharded:
        figures |= pauses(engine, config, Outputs(folder))
    largest = {name: max(rank[name] for rank in mesh.all_gather_object(figures)) for name in figures}
    if mesh.is_main:
        (folder / "figures.json").write_text(json.dumps(largest))


def pauses(engine: Engine, config: ResolvedConfig, outputs: Outputs) -> dict[str, float]:
    """Of the second save of each kind, so that neither pays for memory that is touched for the first time."""
    model = engine.model
    optimizer = build_optimizer(model, config.optimizer)
    state = TrainState(model, optimizer, engine.mesh)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    outputs.metrics.touch()
    run = Run("", 4, config.batches, RunFingerprint({}, {}, "", {}, "", "", {}))
    start, seconds = StartState(outputs, run, Progress(), engine.execution), {}
    with Saver(state, start, replace(config.checkpoint, keep=1), engine.mesh) as saver:
        for step, background in enumerate((False, False, True, True), start=1):
            began = time.perf_counter()
            saver.save(Progress(step), background)
            seconds["Seconds of a background save" if background else "Seconds of a save"] = time.perf_counter() - began
            saver.wait()
    return seconds


def export_command_mib(folder: Path) -> float:
    """The peak of `app.export`, on the checkpoint of one step on two sharded ranks."""
    rng = random.Random(0)
    write_records(folder / "data.jsonl", (chat(words(rng, 8, 0), words(rng, 8, 0)) for _ in range(2)))
    data = ["dataset=chat", f"dataset.path={folder}/data.jsonl", f"dataset.cache_dir={folder}/cache"]
    layout = ["parallel.dp=2", "parallel.shard=true"]
    api.train(
        [f"model.name_or_path={folder}/model", *data, *layout, "train.show_answers=0", f"output_dir={folder}/run"]
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(api.export, [f"export.run={folder}/run", f"output_dir={folder}/exported"]).result()
        return fresh.submit(peak_mib).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        save_model(Path(name) / "model", SHAPES["Qwen3-0.6B"] | {"vocab_size": 16384})
        for ranks in (1, 2, 4):
            config = resolve(
                Config(model=ModelConfig(f"{name}/model"), parallel=ParallelConfig(ranks, shard=ranks > 1))
            )
            with tempfile.TemporaryDirectory(dir=name) as folder:
                launch((config, Path(folder)), config.topology, module="benchmarks.loading")
                figures = json.loads((Path(folder) / "figures.json").read_text())
            print(
                f"{ranks} rank(s): " + "; ".join(f"{name} {value:,.1f}" for name, value in figures.items()), flush=True
            )
        print(f"app.export peaks at {export_command_mib(Path(name)):,.1f} MiB")


if __name__ == "__main__":
    run_rank(measure) if sys.argv[1:] else main()
