"""This module opens a run's checkpoint and rebuilds its model's settings, for the commands that only read a run."""

from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from app.checkpoint.earlier_start import START_ADAPTER, open_run
from app.checkpoint.fingerprint import Digest
from app.checkpoint.folder import intact, newest_first
from app.checkpoint.manifest import MANIFEST, Checkpoint
from app.checkpoint.outputs import Outputs
from app.config import Config, ModelConfig
from app.data.chat.template import load_template
from app.messages import UserError
from app.migrations import trained_stop_ids
from app.model.description import ModelDescription
from app.model.vocabulary import NewTokens, add_tokens
from app.model.weights.loading import generation_stop_ids, load_tokenizer


@dataclass(frozen=True)
class SavedRun:
    outputs: Outputs
    config: Config
    checkpoint: Checkpoint

    @classmethod
    def open(cls, run: str, step: str | None) -> "SavedRun":
        """`run` is a run's folder, or a checkpoint's inside it. Nothing is written, so the run may be under way."""
        outputs, config = open_run(run)
        if (Path(run).expanduser() / MANIFEST).exists():
            step = step or Path(run).expanduser().absolute().name.removeprefix("step-")
        checkpoint = _chosen(outputs, step)
        return cls(outputs, checkpoint.run.fingerprint.as_begun(config), checkpoint)


def _chosen(outputs: Outputs, step: str | None) -> Checkpoint:
    folders = newest_first(outputs.checkpoints)
    if step in (None, "best"):
        if (newest := next(filter(None, map(intact, folders)), None)) is None:
            raise UserError(f"{outputs.folder} has no intact checkpoint.")
        if step is None:
            return newest
        if newest.progress.best_step is None:
            raise UserError(
                f"{outputs.folder} was not run with checkpoint.keep_best. Set export.step to a step's number."
            )
        step = str(newest.progress.best_step)
    wanted = outputs.checkpoint(int(step))
    if wanted not in folders:
        steps = ", ".join(str(int(folder.name.removeprefix("step-"))) for folder in reversed(folders)) or "none"
        raise UserError(f"{outputs.folder} has no checkpoint of step {int(step)}. Its steps: {steps}.")
    if (found := intact(wanted)) is None:
        raise UserError(f"The checkpoint of step {int(step)} cannot be read. Set another export.step.")
    return found


@dataclass(frozen=True)
class SavedModel:
    config: Config
    tokenizer: PreTrainedTokenizerBase
    tokens: NewTokens
    stop_ids: list[int]

    @classmethod
    def of(cls, run: SavedRun, model: ModelConfig, template: str | None) -> "SavedModel":
        """Verify the run's base, whose place now is in `model`. `template` is for a checkpoint that lacks its own."""
        saved, config = run.checkpoint.run, run.config
        if model.name_or_path.startswith(("/", ".")) and not Path(model.name_or_path).exists():
            raise UserError(f"The run's base model, {model.name_or_path}, is not here. Set model.name_or_path to it.")
        model = replace(ModelDescription(model).source, special_tokens=config.model.special_tokens)
        dataset = replace(config.dataset, chat_template=template or saved.chat_template or config.dataset.chat_template)
        config = replace(config, model=model, dataset=dataset)

        original, tokenizer = load_tokenizer(model), load_tokenizer(model)
        add_tokens(tokenizer, model.add_tokens, dataset.chat_template, model.special_tokens)
        if dataset.chat_template is not None:
            tokenizer.chat_template = load_template(dataset.chat_template)
        _require_same_base(run, config, tokenizer)
        own_stops = generation_stop_ids(model)
        first_stops = trained_stop_ids(dataset, tokenizer, own_stops) if saved.stop_ids is None else saved.stop_ids
        tokens = NewTokens.find(original, tokenizer, first_stops, own_stops)
        return cls(config, tokenizer, tokens, sorted({*first_stops, *run.checkpoint.progress.stream_stop_ids}))


def _require_same_base(run: SavedRun, config: Config, tokenizer: PreTrainedTokenizerBase) -> None:
    adapter = config.lora.start_from
    different = run.checkpoint.run.fingerprint.base_changes(config.model, adapter, tokenizer)
    if Digest.adapter in different:
        raise UserError(
            f"The adapter in {adapter} has changed since the run began from it. Copy the one that it began from to "
            f"{run.outputs.folder / START_ADAPTER}."
        )
    if different:
        raise UserError(
            f"{config.model.name_or_path} is not what the run started from. What differs: {'; '.join(different)}. "
            "Set model.name_or_path to the run's own base, and dataset.chat_template to its template if it had one."
        )
