"""A job's output folder. This imports no torch, since the commands need it at once."""

import itertools
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from app.atomic import partial_of, published_file, remove, set_aside
from app.checkpoint.ownership import is_own_export, require_own
from app.config import Config
from app.config.conversion import read_config
from app.messages import UserError, say, warn
from app.report.metrics import cut_metrics, read_metrics


@dataclass(frozen=True)
class Outputs:
    folder: Path

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def adapter(self) -> Path:
        return self.folder / "adapter"

    @property
    def best_model(self) -> Path:
        return self.folder / "best_model"

    @property
    def answers(self) -> Path:
        return self.folder / "answers.json"

    @property
    def records(self) -> Path:
        return self.folder / "records.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def config(self) -> Path:
        return self.folder / "config.yaml"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / self.checkpoint_name(step)

    @staticmethod
    def checkpoint_name(step: int) -> str:
        return f"step-{step:08d}"

    def require_own(self, config: Config) -> None:
        """Before anything is written."""
        writes = {
            self.model: True,
            self.adapter: config.lora.rank is not None and config.lora.merge,
            self.best_model: config.checkpoint.keep_best,
        }
        require_own(self.folder, [export for export, written in writes.items() if written])

    def last_step(self) -> int:
        lines = read_metrics(self.metrics)[0] if self.metrics.exists() else []
        return int(lines[-1]["step"]) if lines else 0

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other jobs."""
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.folder / ".lock", timeout=0))
            except Timeout:
                raise UserError(f"Another job is writing to {self.folder}. Set another output_dir.") from None
            except OSError as error:
                raise UserError(f"Cannot write to {self.folder}: {error.strerror}. Set output_dir.") from None
            yield

    def begin(self, config: Config, step: int) -> None:
        """Make the folder ready for the steps after `step`."""
        try:
            self._clear_exports()
            self.answers.unlink(missing_ok=True)
            if step == 0 and self.checkpoint(0).exists():
                remove(self.checkpoint(0))
            if step == 0 and self.metrics.exists() and self.metrics.stat().st_size:
                names = (self.metrics.with_suffix(f".{number}.jsonl") for number in itertools.count(1))
                kept = self.metrics.rename(next(name for name in names if not name.exists()))
                warn(f"There is no checkpoint, so the run starts again. Its earlier metrics are now in {kept}.")
            self.metrics.touch()
            cut_metrics(self.metrics, step)
            self.save_config(config)
        except OSError as error:
            raise UserError(f"Cannot write to {self.folder}: {error.strerror}.") from None

    def stopped_early(self) -> bool:
        return self.metrics.exists() and any("stopped_early" in line for line in read_metrics(self.metrics)[0][-1:])

    def saved_config(self) -> Config:
        return read_config(self.config)

    def save_config(self, config: Config) -> None:
        with published_file(self.config) as partial:
            OmegaConf.save(_literal(asdict(config)), partial)

    def _clear_exports(self) -> None:
        exports = (self.adapter, self.best_model, self.model)
        for folder in [*map(partial_of, exports), *self.checkpoints.glob(partial_of(Path("step-" + "[0-9]" * 8)).name)]:
            shutil.rmtree(folder, ignore_errors=True)
        step = self.last_step()
        for folder in filter(is_own_export, exports):
            say(f"The export of step {step} is now in {set_aside(folder, f'{folder.name}-step-{step}{{}}')}.")


def _literal(value: Any) -> Any:
    """Plain values that OmegaConf reads back as they are, `${…}` in text included."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
