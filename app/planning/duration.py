"""This module estimates a run's time, GPU hours and cost, as the range between a slow device and a fast one."""

import functools
import math
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from app.config.execution import Routes
from app.model.kernels.matmul import product
from app.model.kernels.switch import using
from app.planning.work import RunWork, Work
from app.report.spending import in_figures, in_time
from app.training.job import Job

_H100_FLOPS = {True: 989e12, False: 67e12}  # the peaks in dense bf16 and in fp32
# Other trainers' published tokens a second on one H100, as the lowest and highest share of its peak at each number of
# active parameters. docs/scaling.md has the figures.
_PUBLISHED_SIZES = (0.6e9, 1.7e9, 7.5e9)
_PUBLISHED_SHARES = (0.05, 0.14, 0.27), (0.13, 0.57, 0.57)
# The rest are guesses, each for the slow end and the fast end.
_GPU_BANDWIDTH = 1.5e12, 3e12
_LINKS = {False: 100e9, True: 25e9}  # within a node and between nodes; at the fast end, sending takes no time
_LAYER_SECONDS = {"cuda": (1.5e-3, 0.3e-3), "cpu": (2e-3, 0.3e-3)}
_SHARES_OF_MEASURED = 0.35, 0.9
_MEASURING_SECONDS, _LEAST_CALLS = 0.15, 12
_MEASURED_ROWS, _MEASURED_WIDTH, _MEASURED_VALUES = 512, 2048, 2**24


@dataclass(frozen=True)
class Speed:
    flops: float
    bandwidth: float
    layer_seconds: float
    """A call of a layer takes at least this long, however few tokens it has."""
    link: float = math.inf

    def seconds(self, work: Work) -> float:
        bounds = work.flops / self.flops, work.moved / self.bandwidth, work.layer_calls * self.layer_seconds
        return max(bounds) + work.sent / self.link


def describe_time(job: Job, device_type: str, work: RunWork) -> str:
    on_gpus = device_type == "cuda"
    (slow, fast), basis = (_published if on_gpus else _measured)(job, work)
    least, most = work.by_use(), work.by_use(to_the_limit=True)
    uses = {use: [sum(map(fast.seconds, least[use])), sum(map(slow.seconds, most[use]))] for use in least}
    seconds, gpus = np.sum(list(uses.values()), axis=0), job.config.topology.world_size
    lines = [f"Estimated time: {in_time(*seconds)}, on {f'{gpus:,} H100(s)' if on_gpus else 'this CPU'}"]
    lines += [f"  {in_time(*own):>18}  {use}" for use, own in uses.items()]
    hours, price = gpus * seconds / 3600, job.config.given.train.price_per_gpu_hour
    if on_gpus and price is not None:
        cost = " to ".join(f"{price * end:,.2f}" for end in hours)
        lines += [f"GPU hours: {in_figures(*hours)}", f"Cost: {cost}, at {price:g} a GPU hour"]
    elif on_gpus:
        lines.append(f"GPU hours: {in_figures(*hours)}. For their cost, add train.price_per_gpu_hour.")
    elif price is not None:
        lines.append("Cost: none, since train.price_per_gpu_hour is for GPUs and this plan has none.")
    return "\n".join([*lines, f"{basis} Starting, compiling, saving and exporting are not counted."])


def _published(job: Job, work: RunWork) -> tuple[list[Speed], str]:
    size, bf16 = work.model.active_parameters, job.config.model.bf16
    # A model below the smallest published size is bound by launching kernels, and takes no more tokens a second.
    below = min(size / _PUBLISHED_SIZES[0], 1)
    shares = [below * float(np.interp(math.log(size), np.log(_PUBLISHED_SIZES), own)) for own in _PUBLISHED_SHARES]
    if not bf16:  # arithmetic is so much slower that even a small model keeps the GPU busy
        shares = [own[-1] for own in _PUBLISHED_SHARES]
    links = _LINKS[job.config.topology.nodes > 1], math.inf
    rates = [share * _H100_FLOPS[bf16] for share in shares]
    speeds = [Speed(*own) for own in zip(rates, _GPU_BANDWIDTH, _LAYER_SECONDS["cuda"], links, strict=True)]
    return speeds, (
        f"Spanloom's own speed has not been measured on a GPU. The range takes {in_figures(100 * shares[0])}% to "
        f"{in_figures(100 * shares[1])}% of an H100's {'bf16' if bf16 else 'fp32'} peak, going by what other trainers "
        "have published for dense models. Another card, an MoE, a hybrid or NF4 may be slower."
    )


def _measured(job: Job, work: RunWork) -> tuple[list[Speed], str]:
    sizes, ranks = work.model.sizes, job.config.topology.ranks_per_node
    flops, bandwidth = measure_cpu(sizes.hidden, sizes.inner, job.config.model.bf16, work.routes)
    slowest, fastest = _SHARES_OF_MEASURED
    speeds = [
        Speed(share * flops / ranks, share * bandwidth / ranks, layer_seconds)
        for share, layer_seconds in zip(_SHARES_OF_MEASURED, _LAYER_SECONDS["cpu"], strict=True)
    ]
    return speeds, (
        f"The range takes {slowest:.0%} to {fastest:.0%} of the {in_figures(flops / 1e9)} GFLOP/s that this CPU "
        "reached just now in a matrix product of the model's size, so it is for a CPU that does nothing else."
    )


@functools.cache
def measure_cpu(hidden: int, inner: int, bf16: bool, routes: Routes) -> tuple[float, float]:
    """Return the FLOPs and the bytes of memory that all of this process's threads get through in a second."""
    hidden, inner = min(hidden, _MEASURED_WIDTH), min(inner, _MEASURED_WIDTH)
    dtype = torch.bfloat16 if bf16 else torch.float32
    states = torch.ones(_MEASURED_ROWS, hidden, dtype=dtype)
    weight = torch.ones(inner, hidden, dtype=dtype)
    values = torch.ones(_MEASURED_VALUES)
    with using(routes):  # one route can be twice as fast as another
        flops = 2 * _MEASURED_ROWS * hidden * inner * _calls_a_second(lambda: product(states, weight))
    return flops, 2 * values.nbytes * _calls_a_second(values.neg_)


def _calls_a_second(call: Callable[[], object]) -> float:
    """Go by the fastest of several calls, which neither a warm-up nor another process has slowed."""
    seconds: list[float] = []
    while sum(seconds) < _MEASURING_SECONDS or len(seconds) < _LEAST_CALLS:
        seconds.append(timeit.timeit(call, number=1))
    return 1 / min(seconds)
