"""This module cross-checks the dataset settings, and those of each source of a blend."""

import functools
from datetime import datetime

from app.config.prompt_template import template_parts
from app.config.schema import AlpacaWording, DatasetConfig, DatasetKind, Overlong, Rendering
from app.config.validation.keys import check_least, check_options, first_changed
from app.messages import UserError, warn

NO_DATA = "There is no data to read. Add dataset.path=FILE (or a folder, glob or hub id)."
_DATASET_LEAST = {"max_length": 2, "max_records": 1, "shuffle_seed": 0, "workers": 1, "shuffle_buffer": 1}
RAW_KINDS = (DatasetKind.text, DatasetKind.indexed)
KINDS_WITHOUT_PROMPT = (DatasetKind.chat, *RAW_KINDS)
_ALPACA_COLUMNS = ("instruction", "input", "output")
COLUMNS_OF_KIND = {
    DatasetKind.chat: {"messages", "tools", "system"},
    DatasetKind.prompt_completion: {"prompt", "completion", "tools", "system"},
    DatasetKind.alpaca: {*_ALPACA_COLUMNS, "system"},
    DatasetKind.preference: {"prompt", "chosen", "rejected", "tools", "system"},
    DatasetKind.text: {"text"},
    DatasetKind.indexed: {"input_ids", "labels"},
    DatasetKind.feedback: {"messages", "prompt", "completion", "tools", "system", "label", *_ALPACA_COLUMNS},
    DatasetKind.labelled: {"messages", "text", "prompt", "completion", "tools", "system", "label"},
}


def validate_dataset(dataset: DatasetConfig) -> None:
    check_least(dataset, _DATASET_LEAST, "dataset.")
    check_options(dataset, "dataset")
    if dataset.path is None and not (dataset.blend or dataset.eval_path or dataset.eval_sets):
        raise UserError(NO_DATA)
    if dataset.delimiter is not None and len(dataset.delimiter) != 1:
        raise UserError("dataset.delimiter is one character, as in \"dataset.delimiter=';'\".")
    try:
        if dataset.template_date is not None:
            datetime.fromisoformat(dataset.template_date)
    except ValueError:
        raise UserError(f"dataset.template_date is {dataset.template_date}. Write it as 2026-01-31.") from None
    for name, pair in vars(dataset.markers).items():
        if pair is not None and (len(pair) != 2 or not all(pair)):
            raise UserError(f"dataset.markers.{name} takes two strings: the opening and the closing one.")
    weight = dataset.columns.weight
    if not (weight is None or weight is False or (isinstance(weight, str) and weight.strip())):
        raise UserError(
            f"dataset.columns.weight is {weight!r}. Set it to the name of the column that weighs a record, as in "
            "dataset.columns.weight=weight, or to false for none."
        )
    for name, column in vars(dataset.columns).items():
        applies = name == "weight" or name in COLUMNS_OF_KIND[dataset.kind] or dataset._target_ is not None
        if column is not None and not applies:
            kind = next(kind for kind, names in COLUMNS_OF_KIND.items() if name in names)
            raise UserError(f"dataset.columns.{name} does not apply to {dataset.kind} records. Add dataset={kind}.")
    is_worded = dataset.kind in (DatasetKind.alpaca, DatasetKind.feedback) and not dataset.as_chat
    if dataset.alpaca != AlpacaWording() and not is_worded:
        raise UserError("dataset.alpaca.* applies only with dataset=alpaca dataset.as_chat=false.")
    for name, fields in (("with_input", ["{instruction}", "{input}"]), ("without_input", ["{instruction}"])):
        if not all(field in getattr(dataset.alpaca, name) for field in fields):
            raise UserError(f"dataset.alpaca.{name} must contain {' and '.join(fields)}.")
    if dataset.rendering is Rendering.single and dataset.kind is DatasetKind.alpaca and not dataset.as_chat:
        raise UserError("dataset.rendering applies to chat templates. Add dataset.as_chat=true.")
    _check_system(dataset)
    _check_prompt_template(dataset)
    _check_kind(dataset)
    _check_streaming(dataset)


def _check_system(dataset: DatasetConfig) -> None:
    if dataset.system is None:
        return
    if not dataset.system.strip():
        raise UserError("dataset.system is empty. For no system message, add dataset.system=null.")
    if dataset.kind in RAW_KINDS:
        raise UserError(f"dataset={dataset.kind} has no messages, so dataset.system does not apply. Remove it.")
    if dataset.kind is DatasetKind.alpaca and not dataset.as_chat:
        raise UserError("dataset.system needs a chat template. Add dataset.as_chat=true.")
    _warn_of_spelt_line_break("system", dataset.system)


def _check_prompt_template(dataset: DatasetConfig) -> None:
    if dataset.prompt_template is None:
        return
    template_parts(dataset.prompt_template)
    if dataset.kind in KINDS_WITHOUT_PROMPT:
        raise UserError(
            f"dataset={dataset.kind} has no prompt column for dataset.prompt_template to replace. Add "
            "dataset=prompt_completion, and dataset.as_chat=true to make the prompt a user's turn."
        )
    replaced = ("columns.prompt", "columns.instruction", "columns.input", "columns.text", "columns.messages", "alpaca")
    if key := first_changed(dataset, *replaced):
        raise UserError(f"dataset.prompt_template makes the whole prompt, so dataset.{key} does not apply. Remove one.")
    _warn_of_spelt_line_break("prompt_template", dataset.prompt_template)


@functools.cache  # a config is validated more than once
def _warn_of_spelt_line_break(key: str, text: str) -> None:
    if "\\n" in text and "\n" not in text:
        warn(
            f"dataset.{key} has a backslash and an n, which stay as they are. For a line break, write "
            f"$'dataset.{key}=...\\n...' in a shell, or use double quotes in YAML."
        )


def _check_kind(dataset: DatasetConfig) -> None:
    kind = dataset.kind
    if dataset.blend:
        return  # each source is checked with the settings that it ends up with
    key = first_changed(dataset, "token_type", "plain_text", "markers.assistant")
    if key and kind is not DatasetKind.indexed:
        raise UserError(f"dataset.{key} is for data that is tokenized already. Add dataset=indexed.")
    if kind not in RAW_KINDS and (dataset.concatenate or dataset.overlong is Overlong.split):
        key = "concatenate=false" if dataset.concatenate else "overlong=drop"
        raise UserError(
            f"Only plain text can be split or concatenated, and these are {kind} records. Add dataset.{key}."
        )
    plain = kind is DatasetKind.text or dataset.plain_text or dataset.token_type is not None
    if plain and (key := first_changed(dataset, "as_chat", "rendering", "train_on", "markers")):
        raise UserError(f"dataset.{key} does not apply to plain text, in which every token is trained. Remove it.")
    if dataset.concatenate and not plain:
        raise UserError(
            "dataset.concatenate is for plain text. Add dataset.plain_text=true or dataset.concatenate=false."
        )
    if dataset.concatenate and dataset.overlong is not Overlong.split:
        raise UserError("dataset.concatenate cuts documents wherever a row ends. Add dataset.overlong=split.")
    if kind is DatasetKind.preference:
        if dataset.overlong not in (Overlong.drop, Overlong.error):
            raise UserError(
                "Truncating a preference pair could change which side is better. Add dataset.overlong=drop."
            )
        if dataset.train_on.prompts:
            raise UserError("The prompt's loss cancels out in a preference pair. Add dataset.train_on.prompts=false.")
    if kind is DatasetKind.feedback and dataset.train_on.prompts:
        raise UserError("Feedback is about the answer, and not its prompt. Add dataset.train_on.prompts=false.")


def _check_streaming(dataset: DatasetConfig) -> None:
    if not dataset.streaming:
        if key := first_changed(dataset, "shuffle_buffer", "skip_missing_shards"):
            raise UserError(f"dataset.{key} is for streaming. Add dataset.streaming=true, or remove it.")
    elif key := first_changed(dataset, "shuffle_seed", "max_records"):
        raise UserError(
            f"dataset.{key} does not work with streaming. A stream is shuffled by train.seed, and ends at "
            f"train.max_steps. Add dataset.{key}=null."
        )
    elif dataset.kind is DatasetKind.preference:
        raise UserError("Preference pairs cannot be streamed. Add dataset.streaming=false.")
    elif dataset.kind is DatasetKind.feedback:
        raise UserError(
            "Feedback cannot be streamed, since its reference is scored before the run. Add dataset.streaming=false."
        )
    elif dataset.kind is DatasetKind.indexed:
        raise UserError("Tokenized data is memory-mapped, so it needs no streaming. Add dataset.streaming=false.")
