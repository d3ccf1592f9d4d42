"""`train.dry_run=true`: what a run would do and need, found without weights or a GPU."""

import itertools

from app.batching.batcher import Batcher
from app.batching.sampler import BatchSettings, Step, all_steps, count_steps
from app.launch.devices import find_device
from app.launch.footprint import Footprint, RankLoad
from app.launch.job import Job, model_shape
from app.launch.planner import plan_execution
from app.messages import say
from app.model.costs import estimate_costs

_STEPS_LAID_OUT = 8


def dry_run(job: Job, machines: int) -> None:
    config, corpus = job.config, job.data.train
    dp, cp = config.parallel.dp or 1, config.parallel.cp
    settings = BatchSettings.of(config)
    count = count_steps(corpus, settings, config.train)

    # A stream is not read to its end for this.
    seen = count if job.data.stream is None else min(count, _STEPS_LAID_OUT)
    tokens = supervised = 0
    chosen: dict[str | int, Step] = {}
    most = {"tokens": 0, "longest": 0}
    for number, step in enumerate(itertools.islice(all_steps(job.data, settings), seen)):
        lengths = step.corpus.lengths[list(step.samples)]
        tokens, supervised = tokens + lengths.sum(), supervised + step.corpus.count_supervised(step.samples)
        if number < _STEPS_LAID_OUT:
            chosen[number] = step
        for name, size in (("tokens", lengths.sum()), ("longest", lengths.max())):
            if size > most[name]:
                most[name], chosen[name] = size, step

    model, device = model_shape(job), find_device(config, machines)
    config = plan_execution(config, job.data, model, device, settings, count).applied_to(config)
    on_gpu, footprint = device.type == "cuda", Footprint(model, config, machines, device.type)
    batcher = Batcher(config.collator, job.data.pad_id, dp, cp, estimate_costs(model.config))
    loads = {}
    for key, step in chosen.items():
        assignment = batcher.assign(step)
        groups = ([*batcher.batches(step, assignment, rank)] for rank in range(dp))
        loads[key] = [
            RankLoad.of([[batcher.shard(batch, rank) for batch in batches] for batches in passes])
            for passes in groups
            for rank in {0, cp - 1}
        ]
    every = [load for step in loads.values() for load in step]
    usual = [footprint.traffic(load) for key, step in loads.items() if isinstance(key, int) for load in step]
    fewest, most_batches = (bound(load.micro_batches for load in every) for bound in (min, max))

    say(
        f"\nDry run of {config.model.name_or_path}: {config.collator.layout}, dp {dp} x cp {cp} on {machines} "
        f"machine(s), {'GPU' if on_gpu else 'CPU'}, {config.train.precision}. Nothing is trained.\n"
        f"Parameters: {footprint.total:,}, of which {footprint.trained:,} are trained\n"
        f"Steps: {count:,}\n"
        f"Tokens: {'about ' * (seen < count)}{tokens * count // seen:,}, of which {supervised * count // seen:,} are "
        f"supervised; {tokens // seen:,} a step\n"
        f"Micro-batches: {fewest}{f' to {most_batches}' * (most_batches > fewest)} a step on each rank, of up to "
        f"{max(load.tokens for load in every):,} tokens"
    )
    memories = (footprint.memory(load, bool(config.train.activation_checkpointing)) for load in every)
    _show("Estimated memory per rank", max(memories, key=lambda parts: sum(parts.values())))
    _show("Estimated traffic per step and rank", {use: sum(t[use] for t in usual) / len(usual) for use in usual[0]})
    say(f"A checkpoint: {_size(footprint.checkpoint())} on disk and, while it is written, in the hosts' memory")
    if not on_gpu:
        say("To plan for GPUs from here, add train.precision=bf16 and their number as parallel.dp.")


def _show(title: str, parts: dict[str, float]) -> None:
    say(f"{title}: {_size(sum(parts.values()))}")
    for use, size in parts.items():
        if size:
            say(f"  {_size(size):>11}  {use}")


def _size(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
