"""`app.export`: a checkpoint as a model folder, written by this one process a layer at a time."""

from dataclasses import replace
from pathlib import Path

from transformers.utils import logging as transformers_logging

from app.atomic import published_folder
from app.checkpoint.disk import disk_error
from app.checkpoint.export import Exporter
from app.checkpoint.saved_run import SavedRun
from app.checkpoint.side_files import fetch_side_files
from app.checkpoint.values import SavedValues
from app.config import Config
from app.config.resolved import ModelSpec
from app.launch.saved_model import SavedModel
from app.messages import UserError, say
from app.model.build import model_shape
from app.model.loading import generation_config
from app.report.card import write_card


def export_checkpoint(config: Config, base: str | None) -> tuple[Path, int]:
    """Returns the folder and the step. `base` is where the run's base model is now, if it has moved."""
    assert config.export.run is not None
    folder, as_adapter = Path(config.output_dir).expanduser().absolute(), not config.lora.merge
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Nothing was changed. Set another output_dir.")
    run = SavedRun.open(config.export.run, config.export.step)
    if as_adapter and (run.config.lora.rank is None or run.config.model.random_init):
        raise UserError(f"{run.outputs.folder} trained no adapter that could be loaded alone. Remove lora.merge=false.")

    transformers_logging.disable_progress_bar()
    saved = SavedModel.of(run, base, config.dataset.chat_template)
    fetch_side_files(saved.config.model)
    # In fp32 and unquantized, since the frozen weights come from the base's files.
    spec = ModelSpec.of(saved.config, bf16=False)
    spec = replace(spec, base=replace(spec.base, quantize=None))
    model = model_shape(spec, saved.tokens)
    model.generation_config = generation_config(spec.base) or model.generation_config
    values, step = SavedValues(model, run.checkpoint.folder), run.checkpoint.progress.step
    exporter = Exporter(values, spec, saved.tokenizer, saved.stop_ids, saved.tokens, config.export.dtype)
    if not as_adapter:
        exporter.advise()
    try:
        with published_folder(folder) as partial:
            (exporter.adapter if as_adapter else exporter.whole)(partial)
            write_card(partial, saved.config, run.outputs.folder, step, as_adapter)
    except UserError:
        raise
    except Exception as error:
        if (reason := disk_error(error) or (isinstance(error, OSError) and error.strerror)) in (None, False):
            raise
        raise UserError(f"Could not write {folder}: {reason}.") from None
    say(f"The {'adapter' if as_adapter else 'model'} of step {step} is in {folder}")
    return folder, step
