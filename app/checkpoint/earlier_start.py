"""A run's folder keeps what its first start settled: the settings that were left open, and the adapter it began from.

This module imports no torch, since a command needs it before its config is validated.
"""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from app import migrations
from app.checkpoint.outputs import Outputs
from app.checkpoint.ownership import is_own_export
from app.config import Config, DatasetConfig, ExportConfig, ModelConfig
from app.config.batches import longest_allowed
from app.files import published_folder, remove
from app.messages import UserError, say

T = TypeVar("T", bound=Any)

START_ADAPTER = "start_adapter"
_ORIGIN = "origin.txt"
_ADAPTER_FILES = ("adapter_*", "spanloom_*", "*token*", "chat_template*", "vocab.*", "merges.txt")


def resumes(output_dir: str | Path) -> bool:
    """Tell whether the folder holds a run that a new start would go on with, or find finished."""
    outputs = Outputs(Path(output_dir).expanduser())
    return any(outputs.checkpoints.glob("step-*/checkpoint.json")) or is_own_export(outputs.model)


def open_run(run: str) -> tuple[Outputs, Config]:
    """Return a run's files and its settings, for a command that reads it. `run` may be one of its checkpoints."""
    folder = Path(run).expanduser().absolute()
    outputs = Outputs(folder.parents[1] if (folder / "checkpoint.json").exists() else folder)
    if not outputs.config.exists():
        raise UserError(f"{outputs.folder} is not a run's folder: it has no {outputs.config.name}.")
    config, copy = outputs.saved_config(), outputs.folder / START_ADAPTER
    if config.lora.start_from is not None and copy.exists():
        config = with_adapter_in(config, copy)
    elif config.lora.start_from is not None and not Path(config.lora.start_from).expanduser().exists():
        raise UserError(f"The run continued the adapter in {config.lora.start_from}, which is gone. Copy it to {copy}.")
    return outputs, config


def with_earlier_settings(config: Config) -> Config:
    """Fill in the settings that a resumed run leaves open. One that the user has set wins."""
    if (saved := _earlier_config(config)) is None:
        return config
    evaluation = config.evaluation
    if evaluation.metrics and evaluation.monitor == saved.evaluation.monitor:
        evaluation = _filled(evaluation, saved.evaluation, "mode")
    return replace(
        config,
        model=_earlier_model(config.model, saved.model),
        dataset=_earlier_dataset(config, saved.dataset),
        checkpoint=_filled(config.checkpoint, saved.checkpoint, "keep", "keep_best"),
        export=saved.export if config.export == ExportConfig() else config.export,
        evaluation=evaluation,
    )


def _earlier_model(model: ModelConfig, saved: ModelConfig) -> ModelConfig:
    """Stay at the hub commits that the run began with, wherever their branches have moved since."""
    model = replace(model, special_tokens=model.special_tokens or saved.special_tokens)
    name, _, commit = (saved.tokenizer or "").rpartition("@")
    if _is_commit(commit) and model.tokenizer is not None:
        given, _, revision = model.tokenizer.partition("@")
        model = replace(model, tokenizer=saved.tokenizer) if given == name and not _is_commit(revision) else model
    if model.name_or_path != saved.name_or_path or not _is_commit(saved.revision) or _is_commit(model.revision):
        return model
    if model.revision is not None:
        say(f"The run stays at the commit {saved.revision} of its base, wherever {model.revision} is now.")
    return replace(model, revision=saved.revision)


def _earlier_dataset(config: Config, saved: DatasetConfig) -> DatasetConfig:
    dataset = migrations.slices_as_begun(config.dataset, saved)
    if dataset.eval_split == saved.eval_split:  # an open split follows from what is held out
        dataset = _filled(dataset, saved, "split")
    if dataset.max_length is None and saved.max_length is not None:
        dataset = replace(dataset, max_length=longest_allowed(config, saved.max_length))
    return replace(dataset, columns=_filled(dataset.columns, saved.columns, "weight"))


def with_kept_adapter(config: Config) -> Config:
    """Where a resumed run names the adapter that it began from, take the run's own copy. The original may be gone."""
    copy = Path(config.output_dir).expanduser().absolute() / START_ADAPTER
    if not (copy / _ORIGIN).exists() or (saved := _earlier_config(config)) is None:
        return config
    named = config.lora.start_from or config.model.name_or_path
    known = [(copy / _ORIGIN).read_text(encoding="utf-8"), saved.lora.start_from or copy]
    if Path(named).expanduser().resolve() not in [Path(path).expanduser().resolve() for path in known]:
        return config
    if config.lora.start_from is None:
        model = replace(config.model, name_or_path=saved.model.name_or_path)
        config = replace(config, model=model, lora=replace(config.lora, start_from=named))
    return with_adapter_in(config, copy)


def with_adapter_in(config: Config, folder: Path) -> Config:
    """Point every setting that names the folder of `lora.start_from`, or a file in it, at another folder."""
    model, dataset, before = config.model, config.dataset, config.lora.start_from
    assert before is not None
    if model.tokenizer == before:
        model = replace(model, tokenizer=str(folder))
    if dataset.chat_template == str(Path(before).expanduser() / "chat_template.jinja"):
        dataset = replace(dataset, chat_template=str(folder / "chat_template.jinja"))
    return replace(config, model=model, dataset=dataset, lora=replace(config.lora, start_from=str(folder)))


def keep_start_adapter(start_from: str, outputs: Outputs) -> None:
    """Copy the adapter that the run continues into its folder, without any checkpoint or model that lies beside it."""
    origin, copy = Path(start_from).expanduser().resolve(), outputs.folder / START_ADAPTER
    if origin == copy.resolve():
        return
    if copy.exists() and not (copy / _ORIGIN).exists():
        raise UserError(f"This run would write {copy}, which is not from Spanloom. Move it, or set another output_dir.")
    try:
        if copy.exists():
            remove(copy)
        with published_folder(copy) as partial:
            for file in {file for pattern in _ADAPTER_FILES for file in origin.glob(pattern) if file.is_file()}:
                shutil.copyfile(file, partial / file.name)
            (partial / _ORIGIN).write_text(str(origin), encoding="utf-8")
    except OSError as error:
        raise UserError(f"Could not copy the adapter in {origin} to {copy}: {error.strerror}.") from None


def _earlier_config(config: Config) -> Config | None:
    outputs = Outputs(Path(config.output_dir).expanduser())
    return outputs.saved_config() if resumes(outputs.folder) and outputs.config.exists() else None


def _filled(section: T, saved: T, *keys: str) -> T:
    return replace(section, **{key: getattr(saved, key) for key in keys if getattr(section, key) is None})


def _is_commit(revision: str | None) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision or "") is not None
