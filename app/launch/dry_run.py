"""`train.dry_run=true`: what a run would do and need, found without weights or a GPU."""

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from app.batching.batcher import Batcher
from app.batching.sampler import Step, all_steps, count_steps
from app.data.corpus import Corpus
from app.data.stream import Stream
from app.launch.decision import announce, verdict
from app.launch.devices import Device
from app.launch.footprint import Footprint, RankLoad
from app.launch.planner import make_plan
from app.launch.storage import DiskUse
from app.messages import in_bytes, say
from app.model.build import model_shape
from app.model.costs import estimate_costs
from app.model.traits import Architecture
from app.progress import ProgressBar
from app.training.job import Job

_STEPS_LAID_OUT, _STEPS_SURVEYED = 8, 5000


@dataclass
class _Survey:
    """Totals over the steps that were gone through, and the steps that are worth laying out."""

    steps: int = 0
    tokens: int = 0
    supervised: int = 0
    first: list[Step] = field(default_factory=list)
    extremes: dict[str, tuple[int, Step]] = field(default_factory=dict)
    """The step with the most tokens, and the one with the longest sample."""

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
        """A later step may hold a longer sample than those that were gone through. Its record is laid out alone."""
        longest = int(corpus.lengths.argmax())
        if corpus.lengths[longest] > self.extremes["longest"][0]:
            record = bisect.bisect(range(len(corpus)), longest, key=lambda at: corpus.samples_of(at).start) - 1
            self.extremes["later"] = corpus.longest, Step(corpus, (record,), tuple(corpus.samples_of(record)))


def dry_run(job: Job, device: Device) -> None:
    data, batches = job.data.train, job.config.batches
    count = count_steps(data, batches, job.config.length)
    surveyed = min(count, _STEPS_LAID_OUT if isinstance(data, Stream) else _STEPS_SURVEYED)
    with ProgressBar("Surveying steps", surveyed, passing=True) as progress:
        survey = _Survey.of(progress.over(itertools.islice(all_steps(data, batches), surveyed)))
    if surveyed < count and isinstance(data, Corpus):
        survey.add_longest(data)

    plan = make_plan(job, device, batches, count)
    announce(plan, device)
    config, settings = job.config.with_execution(plan.execution), plan.execution.memory
    model, topology = model_shape(config.model, job.tokens), config.topology
    footprint = Footprint(model, config, device.type)
    batcher = Batcher(config.collator, job.data.pad_id, topology.dp, topology.cp, estimate_costs(model.config))
    usual = [load for step in survey.first for load in _loads(batcher, step)]
    every = usual + [load for _, step in survey.extremes.values() for load in _loads(batcher, step)]

    fewest, most = min(load.micro_batches for load in every), max(load.micro_batches for load in every)
    about, basis = ("about ", f", going by the first {surveyed:,}") if surveyed < count else ("", "")
    say(
        f"\nDry run of {config.model.base.name_or_path}: {config.collator.layout}, {topology} "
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
    recomputed = settings.recomputed_share(Architecture(model.config).sizes.layers)
    traffic = [footprint.traffic(load, recomputed) for load in usual]
    mean_traffic = {use: sum(parts[use] for parts in traffic) / len(traffic) for use in traffic[0]}
    _show("Estimated traffic per step and rank", mean_traffic)
    if settings.offload:
        offloaded = footprint.activations.offloaded(max(load.tokens for load in every))
        say(f"Offloaded activations: {in_bytes(offloaded)} of pinned host memory for each rank")
    say(DiskUse.of(job, footprint, count).describe())
    if plan.need is not None:
        say(f"\n{verdict(job, device, plan, count)}")
    if device.type != "cuda":
        say("To plan for GPUs from here, add one's GiB as train.device_memory, and their number as parallel.dp.")


def _loads(batcher: Batcher, step: Step) -> list[RankLoad]:
    """Of the first and the last rank of each CP group."""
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
