"""Each job of a sweep gets the folder that holds a job with the same settings, or else an unused one."""

import itertools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app import migrations
from app.checkpoint.outputs import Outputs
from app.checkpoint.ownership import holds_run
from app.config import Config, Layout
from app.config.conversion import flat_values, is_under
from app.files import published_file
from app.messages import UserError, without_secrets

JOB_FILE = "sweep_job.json"
_VERSION = 1
# These settings do not change the steps, so they may differ from one start to the next, unless they are swept.
_OPERATIONAL = (
    *("checkpoint", "logger", "parallel", "preview", "prepare", "dataset.cache_dir", "dataset.workers"),
    *("train.compile", "train.activation_checkpointing", "train.device_memory", "train.eval_every"),
    *("train.show_answers", "dataset.skip_bad_records", "dataset.skip_missing_shards"),
    *("train.offload_activations", "train.tile_mlp", "evaluation.batch_size", "train.price_per_gpu_hour"),
    *("train.kernels", "train.recompute_layers", "train.recompute_attention", "routes"),
)
_LENGTHS = ("train.max_steps", "train.epochs")


@dataclass(frozen=True)
class JobSettings:
    values: dict[str, Any]
    """The settings are stored under their dotted keys."""
    swept: Collection[str]
    """These keys and groups differ between the jobs of the sweep."""

    @classmethod
    def of(cls, config: Config, swept: Collection[str]) -> "JobSettings":
        values = flat_values(config)
        del values["output_dir"]
        return cls(_without_password(values), sorted(swept))

    def distance(self, old: "JobSettings") -> int | None:
        """Count the keys in which this job differs from `old`. Return None if this job cannot resume that one."""
        different = [key for key in self.values | old.values if self.values.get(key) != old.values.get(key)]
        return len(different) if all(self._may_change(key, old) for key in different) else None

    def _may_change(self, key: str, old: "JobSettings") -> bool:
        if is_under(key, [*self.swept, *old.swept]):
            return False
        if key in _LENGTHS:
            before, now = old.values.get(key), self.values.get(key)
            return before is not None and now is not None and float(now) > float(before)
        if key == "collator.max_tokens":
            return self.values["collator.layout"] != Layout.packed
        return is_under(key, _OPERATIONAL)


@dataclass(frozen=True)
class SweepJob:
    group: str
    """W&B and MLflow group the sweep's runs under this name."""
    settings: JobSettings


class JobFolders:
    """One instance hands out the folders of one sweep, and never the same folder twice."""

    def __init__(self) -> None:
        self._taken: set[Path] = set()

    def choose(self, wanted: Path, settings: JobSettings) -> Path:
        """Return the folder that this job resumes, or else the first unused one.

        `wanted` is tried first. After it come the other numbers if its name is a number, or else NAME-2 and so on.
        """
        wanted = wanted.expanduser()
        stem, first = ("", 0) if wanted.name.isdecimal() else (f"{wanted.name}-", 2)
        pattern = re.compile(rf"{re.escape(stem)}\d+")
        others = sorted(path for path in wanted.parent.glob("*") if pattern.fullmatch(path.name))
        jobs = {folder: old for folder in (wanted, *others) if (old := _job_in(folder, settings))}
        matches = [
            (distance, number, folder)
            for number, (folder, old) in enumerate(jobs.items())
            if folder not in self._taken and (distance := settings.distance(old)) is not None
        ]
        unused = itertools.chain([wanted], (wanted.with_name(f"{stem}{n}") for n in itertools.count(first)))
        chosen = min(matches)[-1] if matches else next(folder for folder in unused if self._is_unused(folder))
        self._taken.add(chosen)
        return chosen

    def _is_unused(self, folder: Path) -> bool:
        return folder not in self._taken and not (folder / JOB_FILE).exists() and not holds_run(folder)


def record_job(folder: Path, settings: JobSettings) -> None:
    with published_file(folder / JOB_FILE) as partial:
        saved = {"version": _VERSION, "settings": settings.values, "swept": settings.swept}
        partial.write_text(json.dumps(saved, indent=1), encoding="utf-8")


def _without_password(values: dict[str, Any]) -> dict[str, Any]:
    uri = values.get("logger.uri")
    return values | {"logger.uri": uri and without_secrets(uri)}


def _job_in(folder: Path, new: JobSettings) -> JobSettings | None:
    try:
        if (folder / JOB_FILE).exists():
            saved = json.loads((folder / JOB_FILE).read_bytes())
            return JobSettings(
                migrations.sweep_settings(_without_password(saved["settings"]), new.values), saved["swept"]
            )
        if not holds_run(folder):
            return None
        values = migrations.sweep_settings_of_config(Outputs(folder).saved_config(), new.values)
        return JobSettings(_without_password(values), ())
    except (OSError, ValueError, KeyError, TypeError, UserError):
        return None  # so the folder is left alone
