"""This module estimates how much a run will write, and compares that with the free disk space."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from app.config import ExportType, Schedule
from app.config.schedule import Interval
from app.messages import in_bytes, warn
from app.planning.footprint import Footprint
from app.training.job import Job


@dataclass(frozen=True)
class DiskUse:
    """All sizes are in bytes."""

    checkpoint: float
    checkpoints: int
    """At most this many checkpoints exist at once."""
    exports: float
    folder: Path
    free: float

    @classmethod
    def of(cls, job: Job, footprint: Footprint, steps: int) -> "DiskUse":
        config, settings = job.config, job.config.checkpoint
        lora = config.model.lora
        periodic = 0
        if every := Interval.of(settings.every):
            epochs = math.ceil(config.length.epochs) if config.length.max_steps is None else steps
            # An old checkpoint is deleted only once the new one is complete, and the stable phase's last one never.
            periodic = min(settings.kept + 1, every.count(steps, epochs)) + (config.optimizer.schedule is Schedule.wsd)
        is_fp32 = config.export.dtype is ExportType.fp32 or (
            config.export.dtype is ExportType.base and job.model.config.dtype in (None, torch.float32)
        )
        whole = job.model.with_towers().num_parameters() * (4 if is_fp32 else 2)
        adapter = 0 if lora is None else 4 * footprint.trained
        model = whole if lora is None or lora.merge else adapter
        exports = model * (2 if settings.keep_best else 1) + (adapter if lora is not None and lora.merge else 0)

        wanted = Path(config.given.output_dir).expanduser().absolute()
        folder = next(path for path in (wanted, *wanted.parents) if path.exists())
        checkpoints = periodic + bool(settings.keep_best)
        return cls(footprint.checkpoint(), checkpoints, exports, folder, shutil.disk_usage(folder).free)

    @property
    def total(self) -> float:
        return self.checkpoints * self.checkpoint + self.exports

    def describe(self) -> str:
        return (
            f"A checkpoint: {in_bytes(self.checkpoint)} on disk and, while it is written, in host memory\n"
            f"Disk: {in_bytes(self.total)} for up to {self.checkpoints} checkpoint(s) and {in_bytes(self.exports)} of "
            f"exports. {self.folder} has {in_bytes(self.free)} free{'' if self.total <= self.free else ': too little'}."
        )


def check_disk(job: Job, device_type: str, steps: int) -> None:
    try:
        use = DiskUse.of(job, Footprint(job, device_type), steps)
        held = sum(path.stat().st_size for path in use.folder.glob("checkpoints/*/*"))
    except OSError as error:
        return warn(f"Could not check the free space for {job.config.given.output_dir}: {error.strerror}.")
    if use.total > use.free + held:
        warn(
            f"The run will write up to {in_bytes(use.total)}, and {use.folder} has {in_bytes(use.free)} free. Make "
            "room, or lower it with checkpoint.keep=1, export.dtype=base or, under LoRA, lora.merge=false."
        )
