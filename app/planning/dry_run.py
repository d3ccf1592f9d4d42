"""`train.dry_run=true` reports what a run would do and need, without loading weights or using a GPU."""

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from app.batching.batcher import Batcher
from app.batching.sampler import Step, all_steps, count_steps
from app.data.corpus import Corpus
from app.data.stream import Stream
from app.messages import in_bytes, say
from app.planning.decision import announce, verdict
from app.planning.devices import Device
from app.planning.duration import describe_time
from app.planning.footprint import Footprint, RankLoad
from app.planning.planner import make_plan
from app.planning.storage import DiskUse
from app.planning.work import RunWork
from app.progress import ProgressBar
from app.training.job import Job

_STEPS_LAID_OUT, _STEPS_SURVEYED = 8, 5000


@dataclass
class _Survey:
    """A survey holds totals over the run's first steps, and the few steps worth splitting into micro-batches."""

    steps: int = 0
    tokens: int = 0
    supervised: int = 0
    first: list[Step] = field(default_factory=list)
    extremes: dict[str, tuple[int, Step]] = field(default_factory=dict)
    """The extremes are the step with the most tokens and the step with the longest sample, each with that size."""

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "_Survey":
        survey = cls()
        for step in steps:
            lengths = step.corpus.lengths[list(step.samples)]
            survey.steps += 1
            survey.tokens += int(lengths.sum())
            survey.supervised += step.corpus.count_supervised(step.samples)
            if len(survey.first) < _STEPS_LAID_OUT:
                survey.first.append(step)
            for name, size in (("tokens", int(lengths.sum())), ("longest", int(lengths.max()))):
                if name not in survey.extremes or size > survey.extremes[name][0]:
                    survey.extremes[name] = size, step
        return survey

    def add_longest(self, corpus: Corpus) -> None:
        """Add the record with the longest sample as a step of its own, if that sample is longer than any surveyed."""
        longest = int(corpus.lengths.argmax())
        if corpus.lengths[longest] > self.extremes["longest"][0]:
            record = bisect.bisect(range(len(corpus)), longest, key=lambda at: corpus.samples_of(at).start) - 1
            self.extremes["later"] = corpus.longest, Step(corpus, (record,), tuple(corpus.samples_of(record)))


def dry_run(job: Job, device: Device) -> None:
    data, batches = job.data.train, job.config.batches
    count = count_steps(data, batches, job.config.length)
    surveyed = min(count, _STEPS_LAID_OUT if isinstance(data, Stream) else _STEPS_SURVEYED)
    with ProgressBar("Surveying steps", surveyed, transient=True) as progress:
        survey = _Survey.of(progress.over(itertools.islice(all_steps(data, batches), surveyed)))
    if surveyed < count and isinstance(data, Corpus):
        survey.add_longest(data)

    plan = make_plan(job, device, batches, count)
    announce(plan, device)
    job = replace(job, execution=plan.execution)
    config, settings, topology = job.config, plan.execution.memory, job.config.topology
    footprint, batcher = Footprint(job, device.type), job.batcher(job.shape, job.data.pad_id)
    usual = [load for step in survey.first for load in _loads(batcher, step)]
    every = usual + [load for _, step in survey.extremes.values() for load in _loads(batcher, step)]

    fewest, most = min(load.micro_batches for load in every), max(load.micro_batches for load in every)
    about, basis = ("about ", f", going by the first {surveyed:,}") if surveyed < count else ("", "")
    say(
        f"\nDry run of {config.model.base.name_or_path}: {job.execution.layout}, {topology} "
        f"on {topology.nodes} node(s), {'GPU' if device.type == 'cuda' else 'CPU'}, {config.model.precision}. "
        "Nothing is trained.\n"
        f"Parameters: {footprint.total:,}, of which {footprint.trained:,} are trained\n"
        f"Steps: {count:,}\n"
        f"Tokens: {about}{survey.tokens * count // surveyed:,}, of which {survey.supervised * count // surveyed:,} "
        f"are supervised; {survey.tokens // surveyed:,} a step{basis}\n"
        f"Micro-batches: {fewest if fewest == most else f'{fewest} to {most}'} a step on each rank, of up to "
        f"{max(load.tokens for load in every):,} tokens"
    )
    memories = (footprint.memory(load, settings) for load in every)
    _show("Estimated memory per rank", max(memories, key=lambda parts: sum(parts.values())))
    recomputed = settings.recomputed_share(job.model.architecture.sizes.layers)
    traffic = [footprint.traffic(load, recomputed) for load in usual]
    mean_traffic = {use: sum(parts[use] for parts in traffic) / len(traffic) for use in traffic[0]}
    _show("Estimated traffic per step and rank", mean_traffic)
    if settings.offload:
        offloaded = footprint.activations.offloaded(max(load.tokens for load in every))
        say(f"Offloaded activations: {in_bytes(offloaded)} of pinned host memory for each rank")
    say(DiskUse.of(job, footprint, count).describe())
    work = RunWork(job, footprint, survey.first, usual, count, survey.tokens * count // surveyed)
    say(describe_time(job, device.type, work))
    say(f"\n{verdict(job, device, plan, count)}")
    if device.type != "cuda":
        say("To plan for GPUs from here, add one's GiB as train.device_memory, and their number as parallel.dp.")


def _loads(batcher: Batcher, step: Step) -> list[RankLoad]:
    """Return the step's load on the first and the last rank of each CP group."""
    assignment, loads = batcher.assign(step), []
    for dp_rank in range(batcher.dp):
        passes = list(batcher.batches(step, assignment, dp_rank))
        for cp_rank in {0, batcher.cp - 1}:
            loads.append(RankLoad.of([[batcher.shard(batch, cp_rank) for batch in batches] for batches in passes]))
    return loads


def _show(title: str, parts: dict[str, float]) -> None:
    say(f"{title}: {in_bytes(sum(parts.values()))}")
    for use, size in parts.items():
        if size:
            say(f"  {in_bytes(size):>11}  {use}")
