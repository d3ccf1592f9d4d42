"""The sources that a dataset config names, each resolved to a complete config of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from app.config.conversion import typed
from app.config.schema import Columns, DatasetConfig, DatasetKind, Overlong
from app.config.splits import Split
from app.config.validation.dataset import RAW_KINDS, validate_dataset
from app.messages import UserError

# One export has one template, and one set of rows has one length limit.
_WHOLE_RUN_KEYS = (
    "blend",
    "eval_sets",
    "chat_template",
    "template_date",
    "max_length",
    "cache_dir",
    "workers",
    "streaming",
    "shuffle_buffer",
)


@dataclass(frozen=True)
class DataSource:
    name: str
    """Empty outside a blend."""
    config: DatasetConfig
    weight: float | None = None


@dataclass(frozen=True)
class DataSources:
    train: tuple[DataSource, ...]
    held_out: tuple[DataSource, ...]
    common: DatasetConfig
    """For the settings that all sources have alike, such as the chat template."""

    @classmethod
    def of(cls, config: DatasetConfig) -> "DataSources":
        base = replace(config, blend={}, eval_sets={})
        train = _training_sources(config, base)
        held_out = [
            DataSource(source.name, _held_out(source.config))
            for source in train
            if source.config.eval_split or source.config.eval_path
        ]
        for name, entry in config.eval_sets.items():
            if any(source.name == name for source in held_out):
                raise UserError(f"dataset.eval_sets.{name} has the name of a source in dataset.blend. Rename it.")
            held_out.append(_named_source(replace(base, split="train", max_records=None), "eval_sets", name, entry))
        if len({source.config.kind is DatasetKind.preference for source in train + held_out}) > 1:
            raise UserError("Preference pairs cannot be mixed with other records. Give every source kind=preference.")
        for source in train + held_out:
            Split.parse(source.config.split)
        return cls(tuple(train), tuple(held_out), config)

    def each(self, change: Callable[[DatasetConfig], DatasetConfig]) -> "DataSources":
        """With a change to every source. `common` stays as the user gave it."""
        train, held_out = (
            tuple(replace(source, config=change(source.config)) for source in sources)
            for sources in (self.train, self.held_out)
        )
        return replace(self, train=train, held_out=held_out)

    def to_score(self) -> "DataSources":
        """Only the held-out sources or, where there are none, the training sources in their place."""
        scored = self.held_out or tuple(replace(source, weight=None) for source in self.train)
        return replace(self, train=(), held_out=scored)

    @property
    def paired(self) -> bool:
        return (self.train or self.held_out)[0].config.kind is DatasetKind.preference


def _training_sources(config: DatasetConfig, base: DatasetConfig) -> list[DataSource]:
    if not config.blend:
        return [DataSource("", base)]
    if config.path is not None or config.eval_path is not None:
        raise UserError(
            "The sources of dataset.blend have their own paths. Add dataset.path=null dataset.eval_path=null, "
            "and name any separate evaluation source in dataset.eval_sets."
        )
    sources = [_named_source(base, "blend", name, entry) for name, entry in config.blend.items()]
    if len({source.weight is None for source in sources}) > 1:
        raise UserError("Give every source of dataset.blend a weight, or none of them.")
    if config.streaming and len(sources) > 1 and sources[0].weight is None:
        raise UserError("The sizes of streamed sources are not known. Give each source of dataset.blend a weight.")
    return sources


def _held_out(config: DatasetConfig) -> DatasetConfig:
    if config.eval_path is not None:
        config = replace(config, path=config.eval_path, config_name=None, revision=None)
    return replace(config, split=config.eval_split or "train", max_records=None)


def _named_source(base: DatasetConfig, group: str, name: str, entry: Any) -> DataSource:
    """The dataset's settings, with the entry's own in their place."""
    key = f"dataset.{group}.{name}"
    if not isinstance(entry, dict):
        raise UserError(f"{key} must hold dataset settings, as in '+{key}.path=FILE'.")
    entry = dict(entry)
    weight = entry.pop("weight", None) if group == "blend" else None
    if weight is not None and not (type(weight) in (int, float) and 0 < weight < math.inf):
        raise UserError(f"{key}.weight is {weight}. Set it to a positive number.")
    unused = ("eval_split", "eval_path") if group == "eval_sets" else ()
    if refused := next((setting for setting in (*_WHOLE_RUN_KEYS, *unused) if setting in entry), None):
        raise UserError(f"{key}.{refused} cannot be set for one source. Set dataset.{refused}.")
    config = _overridden(base, typed(DatasetConfig, entry, key), entry)
    try:
        validate_dataset(config)
    except UserError as error:
        raise UserError(f"In {key}: {error}") from None
    return DataSource(str(name), config, weight)


def _overridden(base: DatasetConfig, own: DatasetConfig, entry: dict[str, Any]) -> DatasetConfig:
    """`base` with the values of `own` for the keys that `entry` sets, less what no longer applies."""
    if "kind" in entry and own.kind is not base.kind:
        base = replace(base, columns=Columns(), _target_=None, options={})
        # Each kind's YAML file sets the usual rule for it: `split` for raw text, and `drop` for the rest.
        if own.kind in RAW_KINDS and base.overlong is Overlong.drop:
            base = replace(base, overlong=Overlong.split)
        elif own.kind not in RAW_KINDS and base.overlong is Overlong.split:
            base = replace(base, overlong=Overlong.drop)
    if "path" in entry:
        base = replace(base, config_name=None, revision=None)
    changes: dict[str, Any] = {"options": own.options} if "_target_" in entry else {}
    for setting in vars(own).keys() & entry.keys():
        value, inherited = getattr(own, setting), getattr(base, setting)
        if is_dataclass(inherited) and not isinstance(inherited, type):
            value = replace(inherited, **{inner: getattr(value, inner) for inner in entry[setting]})
        changes[setting] = value
    return replace(base, **changes)
