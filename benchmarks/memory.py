"""python -m benchmarks.memory: the memory of a long document under CP, of the loss head, and beside TRL."""

import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from app.config import Config
from app.config.resolved import resolve
from app.config.topology import Topology
from app.data.sample import Sample
from app.launch.launcher import launch
from app.model.build import PendingModel
from app.model.heads import ChunkedHead
from app.parallel.mesh import Mesh
from app.training.build import engine_for
from app.training.engine import RankStep
from app.training.job import Setup
from app.training.rank import run_rank
from benchmarks.runs import SMOLLM2, Trial
from benchmarks.workloads import WORDS, Workload, chat, dataset_settings

DOCUMENT = 16_384
BRANCHES, PREFIX = 200, 1000
SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6, "vocab_size": 512}
_SCAN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
FAMILIES: dict[str, dict[str, int]] = {"llama": {}, "qwen3_5_text": _SCAN}


def _small_model(family: str) -> PreTrainedModel:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL, **heads, **FAMILIES[family]))


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that torch's allocator holds during `work`, above what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = (event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]")
    return int(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())


def long_document(job: tuple[int, str, Path]) -> None:
    cp, family, folder = job
    mesh = Mesh.join(Topology(cp=cp))
    model = _small_model(family)
    engine = engine_for(PendingModel(model), Setup.of(resolve(Config())), mesh, pad_id=0)
    sample = Sample(np.arange(DOCUMENT, dtype=np.int32) % 512, np.arange(DOCUMENT) > 0)
    batch = engine.batcher.shard(engine.batcher.collate([sample], share_prefixes=False), mesh.cp_rank)
    work = RankStep(None, [[batch]], [DOCUMENT], DOCUMENT, DOCUMENT, engine.batcher.config.budget)
    (folder / f"{cp}-{mesh.rank}").write_text(str(peak_bytes(lambda: engine.backward(work))))


def many_branches(shared: bool) -> int:
    """The peak of one micro-batch. Without sharing, it has as many samples as give about the same computed tokens."""
    model = _small_model("llama")
    engine = engine_for(PendingModel(model), Setup.of(resolve(Config())), Mesh(torch.device("cpu")), pad_id=0)
    rows = [np.array([0] * PREFIX + [number + 1] * 3, dtype=np.int32) for number in range(BRANCHES if shared else 2)]
    samples = [Sample(ids, np.arange(len(ids)) >= PREFIX) for ids in rows]
    batch = engine.batcher.shard(engine.batcher.collate(samples, share_prefixes=shared), 0)
    work = RankStep(None, [[batch]], [3 * len(rows)], 1, 1, engine.batcher.config.budget)
    return peak_bytes(lambda: engine.backward(work))


def main() -> None:
    for family in FAMILIES:
        peaks = []
        with tempfile.TemporaryDirectory() as name:
            for cp in (1, 2):
                launch((cp, family, Path(name)), Topology(cp=cp), module="benchmarks.memory")
                peaks.append(max(int(path.read_text()) for path in Path(name).glob(f"{cp}-*")) / 2**20)
        one, two = peaks
        print(f"{DOCUMENT:,} tokens on {family}: {one:.0f} MiB at CP 1, {two:.0f} at CP 2 ({two / one:.2f})")

    for shared in (True, False):
        samples = f"{BRANCHES} samples that share" if shared else "2 samples that do not share"
        print(f"{samples} a prefix of {PREFIX:,} tokens: {many_branches(shared) / 2**20:.0f} MiB")

    weight = torch.randn(49152, 64, requires_grad=True)
    for targets in (1024, 8192):
        hidden, tokens = torch.randn(targets, 64, requires_grad=True), torch.zeros(targets, dtype=torch.long)
        peak = peak_bytes(lambda h=hidden, t=tokens: ChunkedHead().summed_loss(h, weight, None, t))
        print(f"The loss head on {targets:,} targets: {peak / 2**20:.0f} MiB")

    def document(rng: random.Random) -> dict[str, object]:
        return chat("Go on.", " ".join(rng.choices(WORDS, k=1000)))

    with tempfile.TemporaryDirectory() as name:
        workload = Workload(records=1, look_alike=document)
        trial = Trial(Path(name), SMOLLM2, workload, dataset_settings(workload, 2, Path(name), None, None))
        ours, theirs = trial.spanloom(2).peak_bytes / 2**30, trial.baseline(2, batch=1).peak_bytes / 2**30
        print(f"Micro-batches of {trial.tokens(0):,} tokens: {ours:.2f} GiB resident, and TRL {theirs:.2f}")


if __name__ == "__main__":
    run_rank(long_document) if sys.argv[1:] else main()
