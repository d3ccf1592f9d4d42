"""What a run will write, beside the room that its disk has."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from app.arithmetic import ceil_div
from app.config import ExportType
from app.launch.footprint import Footprint
from app.messages import in_bytes, warn
from app.model.build import model_shape
from app.model.loading import empty_model, load_config
from app.training.job import Job


@dataclass(frozen=True)
class DiskUse:
    """In bytes."""

    checkpoint: float
    checkpoints: int
    """The most that exist at once."""
    exports: float
    folder: Path
    free: float

    @classmethod
    def of(cls, job: Job, footprint: Footprint, steps: int) -> "DiskUse":
        config, settings = job.config, job.config.checkpoint
        base, lora = config.model.base, config.model.lora
        # An old checkpoint goes only when the new one is whole.
        periodic = 0 if settings.every is None else min(settings.keep + 1, ceil_div(steps, settings.every))
        model_config = load_config(base)
        is_fp32 = config.export.dtype is ExportType.fp32 or (
            config.export.dtype is ExportType.base and model_config.dtype in (None, torch.float32)
        )
        whole = empty_model(base, model_config, towers=True).num_parameters() * (4 if is_fp32 else 2)
        adapter = 0 if lora is None else 4 * footprint.trained
        model = whole if lora is None or lora.merge else adapter
        exports = model * (2 if settings.keep_best else 1) + (adapter if lora is not None and lora.merge else 0)

        wanted = Path(config.given.output_dir).expanduser().absolute()
        folder = next(path for path in (wanted, *wanted.parents) if path.exists())
        checkpoints = periodic + settings.keep_best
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
    config = job.config
    with suppress(Exception):  # the planner has said why this model cannot be estimated
        model = model_shape(config.model, job.tokens)
        use = DiskUse.of(job, Footprint(model, config, device_type), steps)
        held = sum(path.stat().st_size for path in use.folder.glob("checkpoints/*/*"))
        if use.total > use.free + held:
            warn(
                f"The run will write up to {in_bytes(use.total)}, and {use.folder} has {in_bytes(use.free)} free. Make "
                "room, or lower it with checkpoint.keep=1, export.dtype=base or, under LoRA, lora.merge=false."
            )
