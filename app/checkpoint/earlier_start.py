"""A run's folder keeps what its first start settled: the settings left open, and its adapter and tokenizer.

This module imports no torch, since a command needs it before its config is validated.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from app import migrations
from app.checkpoint.outputs import Outputs
from app.checkpoint.ownership import is_own_export
from app.config import Config, DatasetConfig, ExportConfig, ModelConfig, ObjectiveConfig
from app.config.batches import longest_allowed
from app.config.schema import revision_setting
from app.messages import UserError, say

T = TypeVar("T", bound=Any)

START_ADAPTER, START_TOKENIZER = "start_adapter", "start_tokenizer"
ORIGIN = "origin.txt"
"""In the run's copy of an adapter or a tokenizer, this file names the folder that was copied."""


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
    if config.model.tokenizer is not None and (outputs.folder / START_TOKENIZER / ORIGIN).exists():
        config = _with_tokenizer_in(config, outputs.folder / START_TOKENIZER)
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
        objective=_earlier_objective(config.objective, saved.objective),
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
    if model.name_or_path != saved.name_or_path:
        return model
    return replace(model, revision=_earlier_revision(model.revision, saved.revision, "base"))


def _earlier_objective(objective: ObjectiveConfig, saved: ObjectiveConfig) -> ObjectiveConfig:
    """Stay at the hub commit of each frozen model, such as a teacher."""
    options = dict(objective.options)
    for name, value in objective.options.items():
        if (key := revision_setting(name)) in saved.options and value == saved.options.get(name):
            options[key] = _earlier_revision(options.get(key), saved.options[key], name)
    return replace(objective, options=options)


def _earlier_revision(given: str | None, saved: str | None, model: str) -> str | None:
    if not _is_commit(saved) or _is_commit(given):
        return given
    if given is not None:
        say(f"The run stays at the commit {saved} of its {model}, wherever {given} is now.")
    return saved


def _earlier_dataset(config: Config, saved: DatasetConfig) -> DatasetConfig:
    dataset = migrations.slices_as_begun(config.dataset, saved)
    if dataset.eval_split == saved.eval_split:  # an open split follows from what is held out
        dataset = _filled(dataset, saved, "split")
    if dataset.max_length is None and saved.max_length is not None:
        dataset = replace(dataset, max_length=longest_allowed(config, saved.max_length))
    return replace(dataset, columns=_filled(dataset.columns, saved.columns, "weight"))


def with_kept_copies(config: Config) -> Config:
    """Where a resumed run names the adapter or tokenizer that it began from, take its own copy, as that may be gone."""
    if (saved := _earlier_config(config)) is None:
        return config
    run = Path(config.output_dir).expanduser().absolute()
    if _is_copy_of(run / START_TOKENIZER, config.model.tokenizer, saved.model.tokenizer):
        config = _with_tokenizer_in(config, run / START_TOKENIZER)
    named = config.lora.start_from or config.model.name_or_path
    if not _is_copy_of(run / START_ADAPTER, named, saved.lora.start_from):
        return config
    if config.lora.start_from is None:
        model = replace(config.model, name_or_path=saved.model.name_or_path)
        config = replace(config, model=model, lora=replace(config.lora, start_from=named))
    return with_adapter_in(config, run / START_ADAPTER)


def _is_copy_of(copy: Path, named: str | None, saved: str | None) -> bool:
    """`saved` is the folder in config.yaml, which after a resume is the copy in the place that the run then had."""
    if named is None or not (copy / ORIGIN).exists():
        return False
    known = [(copy / ORIGIN).read_text(encoding="utf-8"), saved or copy]
    return Path(named).expanduser().resolve() in [Path(path).expanduser().resolve() for path in known]


def _with_tokenizer_in(config: Config, folder: Path) -> Config:
    return replace(config, model=replace(config.model, tokenizer=str(folder)))


def with_adapter_in(config: Config, folder: Path) -> Config:
    """Point every setting that names the folder of `lora.start_from`, or a file in it, at another folder."""
    model, dataset, before = config.model, config.dataset, config.lora.start_from
    assert before is not None
    if model.tokenizer == before:
        model = replace(model, tokenizer=str(folder))
    if dataset.chat_template == str(Path(before).expanduser() / "chat_template.jinja"):
        dataset = replace(dataset, chat_template=str(folder / "chat_template.jinja"))
    return replace(config, model=model, dataset=dataset, lora=replace(config.lora, start_from=str(folder)))


def _earlier_config(config: Config) -> Config | None:
    outputs = Outputs(Path(config.output_dir).expanduser())
    return outputs.saved_config() if resumes(outputs.folder) and outputs.config.exists() else None


def _filled(section: T, saved: T, *keys: str) -> T:
    return replace(section, **{key: getattr(saved, key) for key in keys if getattr(section, key) is None})


def _is_commit(revision: object) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", str(revision)) is not None
