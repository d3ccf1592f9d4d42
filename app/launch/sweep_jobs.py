"""Gives each job of a sweep its folder: the one that holds a job with the same settings, or else an unused one."""

import itertools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.atomic import published_file
from app.checkpoint.outputs import Outputs
from app.checkpoint.ownership import holds_run
from app.config import Config, Layout
from app.config.flat import flat_values, is_under
from app.messages import UserError

JOB_FILE = "sweep_job.json"
_VERSION = 1
# They leave the steps as they are, so they may differ from one start to the next, unless the sweep is over them.
_OPERATIONAL = (
    *("checkpoint", "logger", "parallel", "preview", "prepare", "dataset.cache_dir", "dataset.workers"),
    *("train.compile", "train.activation_checkpointing", "train.device_memory", "train.eval_every"),
    *("train.show_answers", "dataset.skip_bad_records", "dataset.skip_missing_shards"),
    *("train.offload_activations", "train.tile_mlp", "evaluation.batch_size"),
    *("train.kernels", "train.recompute_layers", "train.recompute_attention", "routes"),
)
_LEFT_OPEN = {
    "train.precision": "auto",
    "parallel.dp": None,
    "collator.max_tokens": None,
    "collator.fallback": True,
    "model.head": None,
}
_LENGTHS = ("train.max_steps", "train.epochs")


@dataclass(frozen=True)
class JobSettings:
    values: dict[str, Any]
    """By dotted key."""
    swept: Collection[str]
    """The keys and groups that differ between the jobs of its sweep."""

    @classmethod
    def of(cls, config: Config, swept: Collection[str]) -> "JobSettings":
        values = flat_values(config)
        del values["output_dir"]
        return cls(values, sorted(swept))

    def distance(self, old: "JobSettings") -> int | None:
        """In how many keys this job differs from the one that it would continue. None if it is another job."""
        different = [key for key in self.values | old.values if self.values.get(key) != old.values.get(key)]
        return len(different) if all(self._may_change(key, old) for key in different) else None

    def _may_change(self, key: str, old: "JobSettings") -> bool:
        if is_under(key, [*self.swept, *old.swept]):
            return False
        if key in _LENGTHS:
            before, now = old.values.get(key), self.values.get(key)
            return before is not None and now is not None and now > before
        if key == "collator.max_tokens":
            return self.values["collator.layout"] != Layout.packed
        return is_under(key, _OPERATIONAL)


@dataclass(frozen=True)
class SweepJob:
    group: str
    """The sweep's name, for W&B."""
    settings: JobSettings


class JobFolders:
    """For one sweep."""

    def __init__(self) -> None:
        self._taken: set[Path] = set()

    def choose(self, wanted: Path, settings: JobSettings) -> Path:
        """`wanted` if it is the job's or unused. Its alternatives are the other numbers, or NAME-2 and so on."""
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


def _job_in(folder: Path, new: JobSettings) -> JobSettings | None:
    try:
        if (folder / JOB_FILE).exists():
            saved = json.loads((folder / JOB_FILE).read_bytes())
            # A key that did not exist then had its default.
            return JobSettings(JobSettings.of(Config(), ()).values | saved["settings"], saved["swept"])
        return _from_saved_config(folder, new) if holds_run(folder) else None
    except (OSError, ValueError, KeyError, TypeError, UserError):
        return None  # so the folder is left alone


def _from_saved_config(folder: Path, new: JobSettings) -> JobSettings:
    """A release before the job file saved only its config, with the values that it had chosen filled in."""
    values = JobSettings.of(Outputs(folder).saved_config(), ()).values
    for key, unset in _LEFT_OPEN.items():
        if new.values[key] == unset:
            values[key] = unset
    return JobSettings(values, ())
