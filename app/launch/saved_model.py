"""The model that a checkpoint belongs to, rebuilt from the run's saved config."""

from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from app.checkpoint.fingerprint import RunFingerprint
from app.checkpoint.saved_run import SavedRun
from app.config import Config, DatasetConfig
from app.config.sources import DataSources
from app.data.chat.template import load_template
from app.data.row_tokenizer import RowTokenizer
from app.launch.data import load_data
from app.messages import UserError, first_line, say, warn
from app.model.loading import generation_stop_ids, load_tokenizer
from app.model.stored import weight_files
from app.model.vocabulary import NewTokens, add_tokens

_AN_EXCHANGE = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


@dataclass(frozen=True)
class SavedModel:
    config: Config
    """The run's."""
    tokenizer: PreTrainedTokenizerBase
    tokens: NewTokens
    stop_ids: list[int]

    @classmethod
    def of(cls, run: SavedRun, base: str | None, template: str | None) -> "SavedModel":
        """`base` and `template` say where those are now, if they have moved since the run."""
        saved, config = run.checkpoint.run, run.config
        model = replace(config.model, name_or_path=base or config.model.name_or_path)
        if base is None and model.name_or_path.startswith(("/", ".")) and not Path(model.name_or_path).exists():
            raise UserError(f"The run's base model, {model.name_or_path}, is not here. Set model.name_or_path to it.")
        dataset = replace(config.dataset, chat_template=template or saved.chat_template or config.dataset.chat_template)
        config = replace(config, model=model, dataset=dataset)

        original, tokenizer = load_tokenizer(model), load_tokenizer(model)
        add_tokens(tokenizer, model.add_tokens, dataset.chat_template)
        if dataset.chat_template is not None:
            tokenizer.chat_template = load_template(dataset.chat_template)
        _require_same_base(saved.fingerprint, config, tokenizer)
        first_stops = _stops_of_data(config, tokenizer) if saved.stop_ids is None else list(saved.stop_ids)
        tokens = NewTokens.find(original, tokenizer, first_stops, generation_stop_ids(model))
        return cls(config, tokenizer, tokens, sorted({*first_stops, *run.checkpoint.progress.stream_stop_ids}))


def _require_same_base(fingerprint: RunFingerprint, config: Config, tokenizer: PreTrainedTokenizerBase) -> None:
    if different := fingerprint.base_changes(weight_files(config.model), tokenizer):
        raise UserError(
            f"{config.model.name_or_path} is not what the run started from. What differs: {'; '.join(different)}. "
            "Set model.name_or_path to the run's own base, and dataset.chat_template to its template if it had one."
        )


def _stops_of_data(config: Config, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The first release's checkpoints do not list the stop tokens that were trained."""
    say("This checkpoint does not list its stop tokens, so the run's data is read to find them.")
    try:
        sources = replace(DataSources.of(config.dataset), held_out=())
        return load_data(config.model, sources, config.objective, config.train.seed)[1].inspected.stop_ids
    except UserError as error:
        warn(f"The data cannot be read ({first_line(error)}). Taking the token that ends a plain answer instead.")
    stops = sorted({*generation_stop_ids(config.model), tokenizer.eos_token_id} - {None})
    if tokenizer.chat_template is None:
        return stops
    settings = DatasetConfig(template_kwargs=config.dataset.template_kwargs)
    return sorted(RowTokenizer(tokenizer, settings, stops)(_AN_EXCHANGE).stop_ids)
