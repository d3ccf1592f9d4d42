"""This module resolves each source that a dataset config names to a complete config of its own."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

from app.config.conversion import typed, with_own_arguments
from app.config.schema import DEFAULT_ROW_TOKENS, Columns, DatasetConfig, DatasetKind, Overlong
from app.config.splits import Split
from app.config.validation.dataset import KINDS_WITHOUT_PROMPT, RAW_KINDS, validate_dataset
from app.messages import UserError

# One export has one template, and one set of rows has one length limit.
_WHOLE_RUN_KEYS = (
    "blend",
    "eval_sets",
    "chat_template",
    "template_date",
    "image_options",
    "max_length",
    "cache_dir",
    "workers",
    "streaming",
    "shuffle_buffer",
)


@dataclass(frozen=True)
class DataSource:
    name: str
    """A training source has a name only in a blend."""
    config: DatasetConfig
    weight: float | None = None


@dataclass(frozen=True)
class DataSources:
    train: tuple[DataSource, ...]
    held_out: tuple[DataSource, ...]
    common: DatasetConfig
    """This config gives the settings that all sources share, such as the chat template."""

    @classmethod
    def of(cls, config: DatasetConfig) -> "DataSources":
        if not config.blend:
            config = _with_split(config)
        base = replace(config, blend={}, eval_sets={})
        train = [replace(source, config=_with_split(source.config)) for source in _training_sources(config, base)]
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
            Split.parse(source.config.split_or_train)
        return cls(tuple(train), tuple(held_out), config)

    def each(self, change: Callable[[DatasetConfig], DatasetConfig]) -> "DataSources":
        """Apply `change` to every source's config, and not to `common`."""
        train, held_out = (
            tuple(replace(source, config=change(source.config)) for source in sources)
            for sources in (self.train, self.held_out)
        )
        return replace(self, train=train, held_out=held_out)

    def with_length_limit(self, limit: int) -> "DataSources":
        """Where `max_length` is open, set it to `limit`, or for raw text and token files to their own default."""

        def limited(config: DatasetConfig) -> DatasetConfig:
            own = min(limit, DEFAULT_ROW_TOKENS) if config.kind in RAW_KINDS else limit
            return replace(config, max_length=config.max_length or own)

        sources = self.each(limited)
        limits = {source.config.max_length for source in (*sources.train, *sources.held_out)}
        return replace(sources, common=replace(self.common, max_length=limits.pop())) if len(limits) == 1 else sources

    def require_split(self) -> None:
        """Refuse to train where the rows that `eval_split` holds out cannot be left out."""
        for config in (source.config for source in self.train if source.config.split is None):
            raise UserError(
                f"With dataset.eval_split={config.eval_split}, it is not clear what is left to train on. Hold out one "
                "slice, such as train[:10%], or set dataset.split. To train on the held-out rows too, add "
                "dataset.split=train."
            )

    def to_score(self) -> "DataSources":
        """Return the sources to evaluate: the held-out ones or, if there are none, the training sources."""
        scored = self.held_out or tuple(replace(source, weight=None) for source in self.train)
        return replace(self, train=(), held_out=scored)

    @property
    def has_groups(self) -> bool:
        """Tell whether each record is a group of samples that are scored together, such as a preference pair."""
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


def _with_split(config: DatasetConfig) -> DatasetConfig:
    """Settle an open `split` as the rows of `train` that are not held out. It stays open if there are none."""
    if config.split is not None:
        return config
    held_out = _held_out(config)
    same_source = all(getattr(held_out, key) == getattr(config, key) for key in ("path", "config_name", "revision"))
    if config.eval_split is not None and same_source and (split := Split.parse(config.eval_split)).name == "train":
        return replace(config, split=split.complement())
    return replace(config, split="train")


def _held_out(config: DatasetConfig) -> DatasetConfig:
    if config.eval_path is not None:
        config = replace(config, path=config.eval_path, config_name=None, revision=None)
    return replace(config, split=config.eval_split or "train", max_records=None)


def _named_source(base: DatasetConfig, group: str, name: str, entry: Any) -> DataSource:
    """Build the source of an entry of `blend` or `eval_sets`, whose settings override the dataset's."""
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
    config = overridden(base, typed(DatasetConfig, entry, key), entry)
    try:
        validate_dataset(config)
    except UserError as error:
        raise UserError(f"In {key}: {error}") from None
    return DataSource(str(name), config, weight)


def overridden(base: DatasetConfig, own: DatasetConfig, entry: dict[str, Any]) -> DatasetConfig:
    """Return `base` with the values of `own` for the keys that `entry` sets. Reset what no longer applies."""
    if "kind" in entry and own.kind is not base.kind:
        base = replace(base, columns=Columns(weight=base.columns.weight), _target_=None, options={})
        if own.kind in KINDS_WITHOUT_PROMPT:
            base = replace(base, prompt_template=None)
        if own.kind in RAW_KINDS:
            base = replace(base, system=None)
        # Each kind's YAML file sets the usual rule for it: `split` for raw text, and `drop` for the rest.
        if own.kind in RAW_KINDS and base.overlong is Overlong.drop:
            base = replace(base, overlong=Overlong.split)
        elif own.kind not in RAW_KINDS and base.overlong is Overlong.split:
            base = replace(base, overlong=Overlong.drop)
    if "path" in entry:
        base = replace(base, config_name=None, revision=None)
    has_own_options = "_target_" in entry or (base._target_ and own._target_)
    changes: dict[str, Any] = {"options": own.options} if has_own_options else {}
    for setting in vars(own).keys() & entry.keys():
        value, inherited = getattr(own, setting), getattr(base, setting)
        if is_dataclass(inherited) and not isinstance(inherited, type):
            value = replace(inherited, **{inner: getattr(value, inner) for inner in entry[setting]})
        changes[setting] = value
    return with_own_arguments(replace(base, **changes))


def cache_folder(cache_dir: str | None) -> Path:
    """Return the folder that `dataset.cache_dir` names, or else the default one."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "spanloom"
    return Path(cache_dir or default).expanduser().absolute()
