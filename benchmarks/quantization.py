"""python -m benchmarks.quantization: the bytes of NF4 weights and of 8-bit Adam's state, on Qwen3-0.6B's shape."""

import sys
import tempfile
from pathlib import Path

import torch

from app.cli.composition import compose_config
from app.config.resolved import ResolvedConfig, resolve
from app.launch.launcher import launch
from app.model.traits import ModelTraits
from app.parallel.mesh import Mesh
from app.training.build import build_engine
from app.training.job import Setup
from app.training.optimizer import build_optimizer
from app.training.rank import run_rank
from benchmarks.loading import peak_mib
from benchmarks.models import SHAPES, save_model

CASES = ["lora.rank=16", "lora.rank=16 model.quantize=nf4", "optimizer=adamw", "optimizer=adamw8bit"]


def measure(job: tuple[str, ResolvedConfig]) -> None:
    case, config = job
    before = peak_mib()
    model = build_engine(Setup.of(config), Mesh(torch.device("cpu")), 0).model
    if config.model.lora is not None:
        layers = (parameter for layer in ModelTraits(model).decoder_layers for parameter in layer.parameters())
        held = sum(parameter.nbytes for parameter in layers if not parameter.requires_grad) / 2**20
        print(
            f"{case}: the frozen layers take {held:,.0f} MiB; loading raises the peak by {peak_mib() - before:,.0f} MiB"
        )
        return
    optimizer = build_optimizer(model, config.optimizer)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    held = sum(value.nbytes for state in optimizer.state.values() for value in state.values()) / 2**20
    print(f"{case}: the state of {model.num_parameters():,} parameters takes {held:,.0f} MiB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), SHAPES["Qwen3-0.6B"])
        for case in CASES:
            config = resolve(
                compose_config([f"model.name_or_path={folder}", "train.precision=bf16", *case.split()], folder)
            )
            launch((case, config), config.topology, module="benchmarks.quantization")


if __name__ == "__main__":
    run_rank(measure) if sys.argv[1:] else main()
