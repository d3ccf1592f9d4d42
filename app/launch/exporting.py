"""For `app.export`, this one process writes a checkpoint as a model folder, a layer at a time."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers.utils import logging as transformers_logging

from app.checkpoint.export import Exporter
from app.checkpoint.folder import disk_error
from app.checkpoint.saved_run import SavedModel, SavedRun
from app.checkpoint.side_files import fetch_side_files
from app.checkpoint.values import SavedValues
from app.config import Config
from app.config.resolved import ModelSpec
from app.files import published_folder
from app.messages import UserError, say
from app.model.build import PendingModel, shaped
from app.model.description import ModelDescription
from app.model.weights.loading import generation_config
from app.report.card import write_card


def export_checkpoint(config: Config) -> tuple[Path, int]:
    """Export, and return the folder and the step."""
    assert config.export.run is not None
    folder, as_adapter = Path(config.output_dir).expanduser().absolute(), not config.lora.merge
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Nothing was changed. Set another output_dir.")
    run = SavedRun.open(config.export.run, config.export.step)

    transformers_logging.disable_progress_bar()
    saved = SavedModel.of(run, config.model, config.dataset.chat_template)
    description = ModelDescription(saved.config.model)
    if (head := run.checkpoint.run.fingerprint.score_head) is not None:
        description = description.with_score_head(head)
    if run.checkpoint.run.fingerprint.reads_images:
        description = description.with_vision()
    fetch_side_files(description.source)
    # In fp32 and unquantized, since the frozen weights come from the base's files.
    spec = ModelSpec.of(saved.config, bf16=False)
    spec = replace(spec, base=replace(spec.base, quantize=None))
    model = shaped(PendingModel(description.new_model()), spec, saved.tokens, torch.device("meta")).model
    model.generation_config = generation_config(description.source) or getattr(model, "generation_config", None)
    values, step = SavedValues(model, run.checkpoint.folder), run.checkpoint.progress.step
    exporter = Exporter(
        values,
        description,
        spec.seed,
        saved.tokenizer,
        saved.stop_ids,
        saved.tokens,
        config.export.dtype,
        saved.config.dataset.image_options,
    )
    if not as_adapter:
        exporter.advise()
    try:
        with published_folder(folder) as partial:
            (exporter.adapter if as_adapter else exporter.whole)(partial)
            if as_adapter:
                run.checkpoint.run.fingerprint.record_base(partial)
            write_card(partial, saved.config, run.outputs.folder, step, model if as_adapter else None, description)
    except UserError:
        raise
    except Exception as error:
        if (reason := disk_error(error) or (isinstance(error, OSError) and error.strerror)) in (None, False):
            raise
        raise UserError(f"Could not write {folder}: {reason}.") from None
    say(f"The {'adapter' if as_adapter else 'model'} of step {step} is in {folder}")
    return folder, step
