"""The splits that a dataset config asks for, each as a config of its own."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from app.config import Columns, DatasetConfig, DatasetKind, Overlong
from app.config.splits import Split
from app.config.validation.dataset import RAW_KINDS, validate_dataset
from app.messages import UserError, first_line

# One export has one template, and one set of rows has one length limit.
_WHOLE_RUN_KEYS = (
    "blend",
    "eval_sets",
    "chat_template",
    "max_length",
    "cache_dir",
    "workers",
    "streaming",
    "shuffle_buffer",
)


@dataclass(frozen=True)
class DataSource:
    name: str
    config: DatasetConfig
    weight: float | None = None


def resolve_sources(config: DatasetConfig) -> tuple[list[DataSource], list[DataSource]]:
    """Those to train on, and those held out."""
    base = replace(config, blend={}, eval_sets={})
    if config.blend and (config.path is not None or config.eval_path is not None):
        raise UserError(
            "The sources of dataset.blend have paths of their own. Add dataset.path=null dataset.eval_path=null, "
            "and name a separate evaluation source in dataset.eval_sets."
        )
    train = [_entry(base, "blend", name, entry) for name, entry in config.blend.items()] or [DataSource("", base)]
    if len({wanted.weight is None for wanted in train}) > 1:
        raise UserError("Give every source of dataset.blend a weight, or none of them.")
    if config.streaming and len(train) > 1 and train[0].weight is None:
        raise UserError("The sizes of streamed sources are not known. Give each source of dataset.blend a weight.")

    held_out = [DataSource(w.name, _held_out(w.config)) for w in train if w.config.eval_split or w.config.eval_path]
    for name, entry in config.eval_sets.items():
        if any(wanted.name == name for wanted in held_out):
            raise UserError(f"dataset.eval_sets.{name} has the name of a source in dataset.blend. Rename it.")
        held_out.append(_entry(replace(base, split="train", max_records=None), "eval_sets", name, entry))
    if len({wanted.config.kind is DatasetKind.preference for wanted in train + held_out}) > 1:
        raise UserError("Preference pairs cannot be mixed with other records. Give every source kind=preference.")
    for wanted in train + held_out:
        Split.parse(wanted.config.split)
    return train, held_out


def _held_out(config: DatasetConfig) -> DatasetConfig:
    if config.eval_path is not None:
        config = replace(config, path=config.eval_path, config_name=None, revision=None)
    return replace(config, split=config.eval_split or "train", max_records=None)


def _entry(base: DatasetConfig, group: str, name: str, entry: Any) -> DataSource:
    """A named source: the dataset's settings, with the entry's own in their place."""
    key = f"dataset.{group}.{name}"
    if not isinstance(entry, dict):
        raise UserError(f"{key} holds dataset settings, as in '+{key}.path=FILE'.")
    entry = dict(entry)
    weight = entry.pop("weight", None) if group == "blend" else None
    if weight is not None and not (type(weight) in (int, float) and 0 < weight < math.inf):
        raise UserError(f"{key}.weight is {weight}. Set it to a positive number.")
    unused = ("eval_split", "eval_path") if group == "eval_sets" else ()
    if refused := next((setting for setting in (*_WHOLE_RUN_KEYS, *unused) if setting in entry), None):
        raise UserError(f"{key}.{refused} cannot be set for one source. Set dataset.{refused}.")
    try:
        typed = cast(DatasetConfig, OmegaConf.to_object(OmegaConf.merge(DatasetConfig, entry)))
    except OmegaConfBaseException as error:
        raise UserError(f"{key}.{error.full_key}: {first_line(error)}") from None

    if "kind" in entry and typed.kind is not base.kind:
        base = replace(base, columns=Columns())
        raw = typed.kind in RAW_KINDS
        if base.overlong is (Overlong.drop if raw else Overlong.split):  # as the kinds' own groups set it
            base = replace(base, overlong=Overlong.split if raw else Overlong.drop)
    if "path" in entry:
        base = replace(base, config_name=None, revision=None)
    changes = {}
    for setting, given in entry.items():
        value, inherited = getattr(typed, setting), getattr(base, setting)
        if hasattr(inherited, "__dataclass_fields__"):
            value = replace(inherited, **{inner: getattr(value, inner) for inner in given})
        changes[setting] = value
    config = replace(base, **changes)
    try:
        validate_dataset(config)
    except UserError as error:
        raise UserError(f"In {key}: {error}") from None
    return DataSource(str(name), config, weight)
