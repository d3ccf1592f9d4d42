"""Cross-checks of a data set, which each source of a blend goes through too."""

from datetime import datetime

from app.config.schema import AlpacaWording, DatasetConfig, DatasetKind, Overlong, Rendering
from app.config.validation.keys import check_least, check_options, first_changed
from app.messages import UserError

NO_DATA = "There is no data to read. Add dataset.path=FILE (or a folder, glob or hub id)."
_DATASET_LEAST = {"max_length": 2, "max_records": 1, "shuffle_seed": 0, "workers": 1, "shuffle_buffer": 1}
RAW_KINDS = (DatasetKind.text, DatasetKind.indexed)
COLUMNS_OF_KIND = {
    DatasetKind.chat: {"messages", "tools", "system"},
    DatasetKind.prompt_completion: {"prompt", "completion", "tools", "system"},
    DatasetKind.alpaca: {"instruction", "input", "output", "system"},
    DatasetKind.preference: {"prompt", "chosen", "rejected", "tools", "system"},
    DatasetKind.text: {"text"},
    DatasetKind.indexed: {"input_ids", "labels"},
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
    for name, column in vars(dataset.columns).items():
        if column is not None and name not in COLUMNS_OF_KIND[dataset.kind] and dataset._target_ is None:
            kind = next(kind for kind, names in COLUMNS_OF_KIND.items() if name in names)
            raise UserError(f"dataset.columns.{name} does not apply to {dataset.kind} records. Add dataset={kind}.")
    if dataset.alpaca != AlpacaWording() and (dataset.kind is not DatasetKind.alpaca or dataset.as_chat):
        raise UserError("dataset.alpaca.* applies only with dataset=alpaca dataset.as_chat=false.")
    for name, fields in (("with_input", ["{instruction}", "{input}"]), ("without_input", ["{instruction}"])):
        if not all(field in getattr(dataset.alpaca, name) for field in fields):
            raise UserError(f"dataset.alpaca.{name} must contain {' and '.join(fields)}.")
    if dataset.rendering is Rendering.single and dataset.kind is DatasetKind.alpaca and not dataset.as_chat:
        raise UserError("dataset.rendering applies to chat templates. Add dataset.as_chat=true.")
    _check_kind(dataset)
    _check_streaming(dataset)


def _check_kind(dataset: DatasetConfig) -> None:
    kind = dataset.kind
    if dataset.blend:
        return  # each source is checked with the settings that it ends up with
    if kind is not DatasetKind.indexed and (
        key := first_changed(dataset, "token_type", "plain_text", "markers.assistant")
    ):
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


def _check_streaming(dataset: DatasetConfig) -> None:
    if not dataset.streaming:
        if key := first_changed(dataset, "shuffle_buffer", "skip_missing_shards"):
            raise UserError(f"dataset.{key} is for streaming. Add dataset.streaming=true, or remove it.")
    elif key := first_changed(dataset, "shuffle_seed", "max_records"):
        raise UserError(
            f"dataset.{key} does not work with streaming. A stream is shuffled by train.seed, and ends at "
            f"train.max_steps. Add dataset.{key}=null."
        )
    elif dataset.kind in (DatasetKind.preference, DatasetKind.indexed):
        why = "Preference pairs cannot be streamed"
        if dataset.kind is DatasetKind.indexed:
            why = "Tokenized data is memory-mapped, so it needs no streaming"
        raise UserError(f"{why}. Add dataset.streaming=false.")
