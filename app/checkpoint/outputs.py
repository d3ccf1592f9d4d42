"""This module manages a job's output folder. It imports no torch, since the commands need it at once."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from app.checkpoint.ownership import is_own_export, require_own
from app.config import Config
from app.config.conversion import literal, nested_values, read_config
from app.files import partial_of, published_file, remove, set_aside
from app.messages import UserError, say, warn, without_secrets
from app.report.metrics import Line, cut_metrics, read_metrics


class Outputs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = folder / "config.yaml"
        self.metrics = folder / "metrics.jsonl"
        self.answers = folder / "answers.json"
        self.records = folder / "records.jsonl"
        self.checkpoints = folder / "checkpoints"
        self.model = folder / "model"
        self.adapter = folder / "adapter"
        self.best_model = folder / "best_model"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / self.checkpoint_name(step)

    @staticmethod
    def checkpoint_name(step: int) -> str:
        return f"step-{step:08d}"

    def require_own(self, config: Config) -> None:
        """Refuse to overwrite the user's own files. Call this before anything is written."""
        writes = {
            self.model: True,
            self.adapter: config.lora.rank is not None and config.lora.merge,
            self.best_model: bool(config.checkpoint.keep_best),
        }
        require_own(self.folder, [export for export, written in writes.items() if written])

    def lines(self) -> list[Line]:
        return read_metrics(self.metrics)[0] if self.metrics.exists() else []

    def last_step(self) -> int:
        lines = self.lines()
        return int(lines[-1]["step"]) if lines else 0

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other jobs."""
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
        return any("stopped_early" in line for line in self.lines()[-1:])

    def saved_config(self) -> Config:
        return read_config(self.config)

    def save_config(self, config: Config) -> None:
        """The report shows this file, and a run's folder is often shared, so it has no password."""
        values = nested_values(config)
        values["logger"]["uri"] = config.logger.uri and without_secrets(config.logger.uri)
        with published_file(self.config) as partial:
            OmegaConf.save(literal(values), partial)

    def _clear_exports(self) -> None:
        exports = (self.adapter, self.best_model, self.model)
        for folder in [*map(partial_of, exports), *self.checkpoints.glob(partial_of(Path("step-" + "[0-9]" * 8)).name)]:
            shutil.rmtree(folder, ignore_errors=True)
        step = self.last_step()
        for folder in filter(is_own_export, exports):
            say(f"The export of step {step} is now in {set_aside(folder, f'{folder.name}-step-{step}{{}}')}.")
