"""This module decides whether a job fits its devices. A dry run reports the verdict, and a real run acts on it."""

from app.config.batches import BatchSettings
from app.config.execution import Execution
from app.messages import UserError, say, warn
from app.planning.alternatives import alternatives
from app.planning.devices import Device
from app.planning.planner import Plan, longest_that_fits, make_plan
from app.training.job import Job

# An estimate is for the worst micro-batch, and has an error. A run may try up to this times the device's memory.
_WORTH_TRYING = 1.2


def require_room(job: Job, device: Device) -> None:
    """Refuse a job that nothing can make fit, before its weights are even downloaded."""
    plan = make_plan(job, device, job.config.batches, steps=1)
    if plan.need > _WORTH_TRYING * device.memory:
        raise UserError(
            f"{verdict(job, device, plan, steps=1)}\ntrain.dry_run=true shows what takes the memory. To try in spite "
            f"of the estimate, add train.device_memory={plan.need / 2**30 + 0.05:.1f}."
        )


def plan_execution(job: Job, device: Device, batches: BatchSettings, steps: int) -> Execution:
    """Plan a real run and print the choices, with a warning if it may not fit in memory."""
    plan = make_plan(job, device, batches, steps)
    announce(plan, device)
    if plan.need > device.memory:
        advice = _shorter_samples(job, device) or ""
        warn(
            f"The run may not fit in memory: it needs {_need(plan, device)}. train.dry_run=true shows what would. "
            f"{advice}".strip()
        )
    return plan.execution


def announce(plan: Plan, device: Device) -> None:
    if chosen := plan.execution.overrides():
        say(f"Chose {' '.join(chosen)} ({_need(plan, device)}).")
    for text in plan.warnings:
        warn(text)


def verdict(job: Job, device: Device, plan: Plan, steps: int) -> str:
    need = f"with its fullest micro-batch it needs {_need(plan, device)}"
    if plan.fits:
        return f"The job fits: {need}, with {' '.join(plan.execution.overrides()) or 'the given settings'}."
    if plan.need <= device.memory:
        opening = f"The job barely fits: {need}, which leaves little room for the estimate's error."
    else:
        opening = f"The job does not fit, even at its leanest settings: {need}."
    if found := alternatives(job, device, steps):
        lines = (f"  {' '.join(one.overrides)}\n      {one.need / 2**30:.1f} GiB a rank; {one.cost}" for one in found)
        advice = f"{opening} Add one of these, the cheapest first:\n" + "\n".join(lines)
    else:
        advice = f"{opening} No other layout or method is enough."
    if shorter := _shorter_samples(job, device):
        return f"{advice}\n{shorter}"
    return advice if found else f"{advice} Take a smaller model, or lower dataset.max_length and collator.max_tokens."


def _shorter_samples(job: Job, device: Device) -> str | None:
    """Say which `dataset.max_length` would fit, and what it would cost in data."""
    if (limit := longest_that_fits(job, device, job.config.batches)) is None:
        return None
    corpus = job.data.inspected
    too_long = corpus.lengths > limit
    share = corpus.supervised[too_long].sum() / corpus.supervised.sum()
    return (
        f"A sample may have {job.data.longest:,} tokens. dataset.max_length={limit} would fit. It would drop or cut "
        f"{too_long.sum():,} of {len(too_long):,} samples, which hold {share:.1%} of the supervised tokens."
    )


def _need(plan: Plan, device: Device) -> str:
    return f"an estimated {plan.need / 2**30:.1f} of {device.memory / 2**30:.1f} GiB a rank"
