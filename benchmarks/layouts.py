"""python -m benchmarks.layouts: the dry run's estimates for large layouts, as the manual's table has them."""

import functools
from dataclasses import replace

from app.config import Config, LoraConfig, ModelConfig, Quantize
from app.config.execution import MemorySettings
from app.config.resolved import ModelSpec, resolve
from app.config.topology import Topology
from app.model.description import ModelDescription
from app.planning.footprint import Footprint, RankLoad
from app.training.job import Setup
from benchmarks.models import SHAPES, config_of

GPUS_PER_NODE = 8
# The model, a document's tokens, the GPUs, CP, and words for the other settings.
ROWS = [
    ("Qwen3-0.6B", 4096, 1, 1, ""),
    ("Qwen3-0.6B", 32768, 1, 1, "recompute"),
    ("Qwen3-0.6B", 131072, 8, 8, "shard"),
    ("Qwen3-0.6B", 4096, 64, 1, ""),
    ("Qwen3-8B", 4096, 1, 1, "LoRA"),
    ("Qwen3-8B", 32768, 1, 1, "LoRA recompute"),
    ("Qwen3-8B", 32768, 1, 1, "LoRA NF4 recompute"),
    ("Qwen3-8B", 4096, 8, 1, "shard"),
    ("Qwen3-8B", 32768, 8, 2, "shard recompute"),
    ("Qwen3-8B", 131072, 8, 8, "shard recompute"),
    ("Qwen3-8B", 32768, 64, 8, "shard"),
    ("Qwen3-8B", 4096, 512, 1, "shard within"),
    ("Qwen3-8B", 131072, 512, 8, "shard within recompute"),
    ("Qwen3-30B-A3B", 4096, 2, 1, "LoRA shard recompute"),
    ("Qwen3-30B-A3B", 4096, 8, 2, "shard recompute"),
    ("Qwen3-30B-A3B", 4096, 8, 1, "shard EP recompute"),
    ("Qwen3-30B-A3B", 32768, 16, 2, "shard recompute"),
    ("Qwen3-30B-A3B", 131072, 64, 8, "shard recompute"),
    ("Qwen3-30B-A3B", 4096, 512, 1, "shard"),
    ("Qwen3-30B-A3B", 131072, 512, 8, "shard recompute"),
]


def one_document(tokens: int, cp: int) -> RankLoad:
    """Under the zigzag, a rank's two chunks see a document's worth of keys, and its keys go to 3/4 of the others."""
    own = tokens // cp
    return RankLoad(1, own, own, keys=tokens * (cp > 1), sent=3 * own * (cp - 1) // 4, all_tokens=own)


@functools.cache
def described(name: str) -> ModelDescription:
    description = ModelDescription(ModelConfig(name))
    description.config, description.commit = config_of(SHAPES[name]), None
    return description


def table() -> list[str]:
    lines = ["| Model | Tokens | GPUs | CP | Settings | GiB a GPU | GiB sent a GPU and step |", "|---" * 7 + "|"]
    for name, tokens, gpus, cp, settings in ROWS:
        base = ModelConfig(name, quantize=Quantize.nf4 if "NF4" in settings else None)
        spec = ModelSpec(base, LoraConfig(rank=16, alpha=32) if "LoRA" in settings else None, bf16=True)
        shards = GPUS_PER_NODE if "within" in settings else gpus if "shard" in settings else 1
        topology = Topology(
            gpus // cp, cp, max(gpus // GPUS_PER_NODE, 1), shards, ep=GPUS_PER_NODE if "EP" in settings else 1
        )
        setup = Setup.of(replace(resolve(Config()), model=spec, topology=topology))
        footprint = Footprint(replace(setup, model=described(name)), "cuda")
        load, recompute = one_document(tokens, cp), "recompute" in settings
        estimates = footprint.memory(load, MemorySettings(tokens, recompute)), footprint.traffic(load, recompute)
        sizes = (f"{sum(parts.values()) / 2**30:.0f}" for parts in estimates)
        cells = [name, f"{tokens // 1024}k", gpus, cp, ", ".join(settings.split()), *sizes]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return lines


if __name__ == "__main__":
    print("\n".join(table()))
