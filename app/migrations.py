"""All code that opens what an earlier release stored is here. tests/releases holds each release's files."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from app.config import Config, DatasetConfig, Mode
from app.config.conversion import flat_values
from app.config.monitor import Monitor
from app.config.sources import DataSources
from app.messages import UserError, first_line, say, warn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Values = dict[str, Any]

# Until fe31763 these were keys of the schema, so every run saved them, whatever its objective.
_SCHEMA_SETTINGS = {"beta": 0.1, "label_smoothing": 0.0, "sft_weight": 0.0, "span_length": 64, "span_share": 0.25}
# A fingerprint that lacks one of these facts is from a run that had this value.
_LATER_MODEL_FACTS: Values = {"objective._target_": None, "optimizer._target_": None, "optimizer.name": "adamw"}
_LATER_MODEL_FACTS |= {"model.quantize": None, "lora.experts": False, "the adapter of lora.start_from": None}
_LATER_MODEL_FACTS |= {"model.train_vision": "none", "whether the records have images": False}
_LATER_MODEL_FACTS |= {"lora.use_rslora": False, "lora.use_dora": False, "lora.modules_to_save": []}
_LATER_SOURCE_FACTS = {"the code of dataset.transform or dataset._target_": None, "dataset.image_options": None}
_LATER_SOURCE_FACTS |= {"dataset.system": None, "dataset.prompt_template": None}
_LATER_TUNING_FACTS = {"evaluation.monitor": ["eval_loss", "min"]}
_NO_WEIGHTS = "4f53cda18c2baa0c0354bb5f9a3ecbe5"  # the digest of an empty list of files
# Where the user left a setting at one of these values, config.yaml has the value that Spanloom chose.
_AUTO_VALUES = {"train.precision": "auto", "parallel.dp": None, "collator.max_tokens": None, "model.head": None}
# Until fe31763 the bundled sample's slices applied to any dataset.path, and these keys had other defaults.
_SAMPLE_SLICES: Values = {"split": "train[32:]", "eval_split": "train[:32]", "shuffle_seed": 42}
_FORMER_DEFAULTS: list[tuple[str, Any]] = [(f"dataset.{key}", value) for key, value in _SAMPLE_SLICES.items()]
_FORMER_DEFAULTS += [("dataset.split", "train"), ("dataset.max_length", 2048), ("export.dtype", "fp32")]
_FORMER_DEFAULTS += [("lora.dropout", 0.0), ("checkpoint.keep", 2), ("checkpoint.keep_best", False)]
_WEIGHT_COLUMN = "dataset.columns.weight"  # no release saved this key
_DUMMY_CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


def objective_options(options: Values, parameters: Collection[str]) -> Values:
    """Drop the former keys of the schema that the objective does not take, if they are at their defaults."""
    return {name: value for name, value in options.items() if name in parameters or not _was_default(name, value)}


def as_begun(config: Config, facts: Values) -> Config:
    """Give a run that a release began the settings that it had there. `facts` are those of its fingerprint.

    A value that the user has set wins.
    """
    model, dataset, objective, evaluation = config.model, config.dataset, config.objective, config.evaluation
    began = {name: facts.get(f"objective.{name}") for name in _SCHEMA_SETTINGS}
    if objective._target_ is not None and None not in began.values():  # a plug-in got the schema's defaults
        config = replace(config, objective=replace(objective, options=began | objective.options))
    if _WEIGHT_COLUMN in facts:  # config.yaml has had the rest since the run's first resume
        return config
    # Every added token was special.
    model = replace(model, special_tokens=model.special_tokens or list(model.add_tokens or []))
    if dataset.columns.weight is None:  # fe31763, which also brought optimizer.name, used a bare `weight` column
        dataset = replace(dataset, columns=replace(dataset.columns, weight="optimizer.name" in facts and "weight"))
    key, mode, *_ = (_LATER_TUNING_FACTS | facts)["evaluation.monitor"]
    if evaluation.mode is None and evaluation.metrics and key == Monitor.of(evaluation).key:  # its name decided
        evaluation = replace(evaluation, mode=Mode(mode))
    return replace(config, model=model, dataset=dataset, evaluation=evaluation)


def slices_as_begun(config: DatasetConfig, saved: DatasetConfig) -> DatasetConfig:
    """Resume a run that got the bundled sample's slices for its own file with the same slices."""
    taken = {key: value for key, value in _SAMPLE_SLICES.items() if getattr(saved, key) == value}
    if config.path != saved.path or (config.path or "").startswith("bundled:"):
        return config
    return replace(config, **{key: value for key, value in taken.items() if getattr(config, key) is None})


def model_facts(saved: Values) -> Values:
    """Update a saved model fingerprint. 8c043fc took no digest of weights that `transformers_weights` names."""
    facts = {**_LATER_MODEL_FACTS, "model.freeze": [], **saved}
    return {name: value for name, value in facts.items() if (name, value) != ("the model's weights", _NO_WEIGHTS)}


def source_facts(saved: Values) -> Values:
    return _LATER_SOURCE_FACTS | saved


def tuning_facts(saved: Values, now: Values) -> Values:
    return _LATER_TUNING_FACTS | _with_objective_keys(saved, now)


def sweep_settings(saved: Values, now: Values) -> Values:
    """Return the settings in a sweep_job.json under today's keys. A key that did not exist then had its default."""
    defaults = {key: value for key, value in flat_values(Config()).items() if key != "output_dir"}
    if _WEIGHT_COLUMN not in saved:
        saved = saved | {
            key: now[key] for key, v in _FORMER_DEFAULTS if (saved.get(key), now[key]) == (v, defaults[key])
        }
    return defaults | _with_objective_keys(saved, now)


def sweep_settings_of_config(saved: Config, now: Values) -> Values:
    """Recover a job's settings from config.yaml, where auto values are filled in: 8c043fc wrote no sweep_job.json."""
    unset = {key: value for key, value in {**_AUTO_VALUES, "collator.fallback": True}.items() if now[key] == value}
    values = {key: value for key, value in flat_values(saved).items() if key not in ("output_dir", _WEIGHT_COLUMN)}
    return sweep_settings(values | unset, now)


def in_text_model(name: str) -> str:
    """Return a tensor's name in the text model, which 8c043fc trained in place of some wrappers, such as Qwen3.5."""
    return name.replace("language_model.", "", 1)


def trained_stop_ids(dataset: DatasetConfig, tokenizer: "PreTrainedTokenizerBase", own_stops: list[int]) -> list[int]:
    """Find the trained stop tokens in the run's data, because 8c043fc's checkpoints do not list them."""
    from app.data.prepare import prepare_data  # these import transformers, which a sweep need not wait for
    from app.data.row_tokenizer import RowTokenizer

    say("This checkpoint does not list its stop tokens, so the run's data is read to find them.")
    try:
        return prepare_data(replace(DataSources.of(dataset), held_out=()), tokenizer, own_stops).inspected.stop_ids
    except UserError as error:
        warn(f"The data cannot be read ({first_line(error)}). Taking the token that ends a plain answer instead.")
    stops = sorted({*own_stops, tokenizer.eos_token_id} - {None})
    if tokenizer.chat_template is None:
        return stops
    settings = DatasetConfig(template_kwargs=dataset.template_kwargs)
    return sorted(RowTokenizer(tokenizer, settings, stops)(_DUMMY_CHAT).stop_ids)


def _with_objective_keys(saved: Values, now: Mapping[str, Any]) -> Values:
    renamed = {key.replace("objective.options.", "objective.", 1): value for key, value in saved.items()}
    return {key: v for key, v in renamed.items() if key in now or not _was_default(key.removeprefix("objective."), v)}


def _was_default(name: str, value: Any) -> bool:
    return name in _SCHEMA_SETTINGS and _SCHEMA_SETTINGS[name] == value
