"""python -m benchmarks.planning: how long the layout of a step takes, and how even the ranks' shares are."""

import time

import numpy as np

from app.batching.batcher import Batcher
from app.batching.costs import Costs
from app.batching.packing import pack
from app.batching.sampler import Step
from app.config import CollatorConfig
from app.data.sample import Sample

COSTS = Costs(per_key=1 / 3840)  # Qwen3-0.6B's


class Made:
    """Stands in for a corpus: random samples that open with the same `shared` tokens."""

    paired = False

    def __init__(self, lengths: np.ndarray, shared: int = 0) -> None:
        rng = np.random.default_rng(0)
        ids = [np.where(np.arange(n) < shared, 0, rng.integers(50_000, size=n)).astype(np.int32) for n in lengths]
        self.sample = [Sample(row, np.arange(len(row)) > len(row) // 2) for row in ids].__getitem__
        self.lengths, self.supervised = lengths, (lengths - 1) // 2
        self.step = Step(self, (), tuple(range(len(lengths))))


def lengths(count: int, median: int, sigma: float, most: int, seed: int = 0) -> np.ndarray:
    return np.clip(np.random.default_rng(seed).lognormal(np.log(median), sigma, count), 32, most).astype(np.int64)


def main() -> None:
    for title, count, budget, dp, cp in (
        ("8 samples", 8, 2048, 1, 1),
        ("a million tokens, one rank", 4800, 16384, 1, 1),
        ("a million tokens, dp 64", 4800, 16384, 64, 1),
        ("a million tokens, dp 4 x cp 4", 4800, 16384, 4, 4),
    ):
        corpus = Made(lengths(count, 200, 0.35, 2048), shared=24)
        batcher, start = Batcher(CollatorConfig(max_tokens=budget), 0, dp, cp, COSTS), time.perf_counter()
        batcher.passes(corpus.step, 0, 0)
        print(f"Planning and collating a step of {title}: {time.perf_counter() - start:.3f} s")

    sizes, start = lengths(10**6, 400, 1.0, 2048).tolist(), time.perf_counter()
    rows = len(pack(sizes, 2048))
    print(f"Packing a million lengths: {time.perf_counter() - start:.1f} s, {sum(sizes) / rows / 2048:.2%} full")

    for dp in (8, 64):
        excess = []
        for seed in range(20):
            corpus = Made(lengths(8 * dp, 650, 1.0, 16384, seed))
            ranks = Batcher(CollatorConfig(max_tokens=16384), 0, dp, 1, COSTS).assign(corpus.step).ranks
            cost = COSTS.of_tokens(0, corpus.lengths)
            slowest = max(sum(cost[list(members)].sum() for members in rank) for rank in ranks)
            excess.append(slowest / max(cost.sum() / dp, cost.max()) - 1)
        print(f"The slowest of {dp} ranks, over the lower bound, at worst in 20 steps: {max(excess):.1%}")


if __name__ == "__main__":
    main()
