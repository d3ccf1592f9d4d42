"""Whether a job fits its devices, as the dry run reports it and the real run acts on it."""

from app.config.batches import BatchSettings
from app.config.execution import Execution
from app.launch.alternatives import alternatives
from app.launch.devices import Device
from app.launch.planner import Plan, make_plan
from app.messages import UserError, say, warn
from app.training.job import Job

# An estimate is for the worst micro-batch, and has an error. Up to this much over the device, a run may still try.
_WORTH_TRYING = 1.2


def require_room(job: Job, device: Device) -> None:
    """Refuse a job that nothing can make fit, before its weights are even downloaded."""
    plan = make_plan(job, device, job.config.batches, steps=1)
    if plan.need is not None and plan.need > _WORTH_TRYING * device.memory:
        raise UserError(
            f"{verdict(job, device, plan, steps=1)}\ntrain.dry_run=true shows what takes the memory. To try in spite "
            f"of the estimate, add train.device_memory={plan.need / 2**30 + 0.05:.1f}."
        )


def plan_execution(job: Job, device: Device, batches: BatchSettings, steps: int) -> Execution:
    """For a real run. Says what was chosen."""
    plan = make_plan(job, device, batches, steps)
    announce(plan, device)
    if plan.need is not None and plan.need > device.memory:
        warn(f"The run may not fit in memory: it needs {_need(plan, device)}. train.dry_run=true shows what would.")
    return plan.execution


def announce(plan: Plan, device: Device) -> None:
    if plan.need is not None and (chosen := plan.execution.overrides()):
        say(f"Chose {' '.join(chosen)} ({_need(plan, device)}).")
    for text in plan.warnings:
        warn(text)


def verdict(job: Job, device: Device, plan: Plan, steps: int) -> str:
    assert plan.need is not None
    need = f"with its fullest micro-batch it needs {_need(plan, device)}"
    if plan.fits:
        return f"The job fits: {need}, with {' '.join(plan.execution.overrides()) or 'the given settings'}."
    if plan.need <= device.memory:
        opening = f"The job barely fits: {need}, which leaves little room for the estimate's error."
    else:
        opening = f"The job does not fit, even at its leanest settings: {need}."
    found = alternatives(job, device, steps)
    if not found:
        return f"{opening} No other layout or method is enough. Lower dataset.max_length, or take a smaller model."
    lines = (f"  {' '.join(one.overrides)}\n      {one.need / 2**30:.1f} GiB a rank; {one.cost}" for one in found)
    return f"{opening} Add one of these, the cheapest first:\n" + "\n".join(lines)


def _need(plan: Plan, device: Device) -> str:
    assert plan.need is not None
    return f"an estimated {plan.need / 2**30:.1f} of {device.memory / 2**30:.1f} GiB a rank"
