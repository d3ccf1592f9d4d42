"""`app.evaluate` and `app.export` take a run's own settings, and change only those that the user has named."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from app.config import Config, DatasetConfig, DatasetKind, EvaluationConfig, ModelConfig, ObjectiveConfig
from app.config.conversion import flat_values, is_under, typed
from app.config.schema import RECORDS_GENERATED_IN_TRAINING, revision_setting
from app.config.scores import PATTERN_METRICS
from app.config.sources import DataSources, overridden
from app.messages import UserError, say

# These keys say where the run's base is now, or how to run it. The others decide what the checkpoint's weights mean.
_MOVABLE = ("name_or_path", "revision", "tokenizer", "trust_remote_code", "head")
_SOURCE_KEYS = ("path", "eval_path", "blend")
# These keys choose the run's own rows, so they do not apply to another source.
_SELECTION = [*_SOURCE_KEYS, "eval_sets", "config_name", "revision", "split", "eval_split", "shuffle_seed"]
_SELECTION += ["max_records", "streaming", "shuffle_buffer", "skip_missing_shards"]


def moved_base(given: ModelConfig, run: ModelConfig, named: Collection[str]) -> ModelConfig:
    """Return the run's model settings, with its base in the place that the user has named."""
    changes = {key: getattr(given, key) for key in _MOVABLE if f"model.{key}" in named}
    if changes.get("name_or_path", run.name_or_path) != run.name_or_path:
        changes.setdefault("revision", None)
    return replace(run, **changes)


def to_evaluate(given: Config, run: Config, named: Collection[str]) -> Config:
    """Return the config that repeats the run's last evaluation, apart from the named keys."""
    values, own = flat_values(given), flat_values(run)
    for key in sorted(values.keys() & named):
        is_fixed = is_under(key, ("model", "lora")) and key.removeprefix("model.") not in _MOVABLE
        if is_fixed and values[key] != own.get(key):
            raise UserError(f"{key} does not apply to a checkpoint of export.run, which has its own. Remove it.")
    dataset, is_new = _dataset(given.dataset, run.dataset, named)
    unpaired = run.dataset.kind is DatasetKind.preference and dataset.kind is not DatasetKind.preference
    train = {key: getattr(run.train, key) for key in ("precision", "seed") if f"train.{key}" not in named}
    return replace(
        given,
        model=moved_base(given.model, run.model, named),
        lora=run.lora,
        dataset=dataset,
        objective=_objective(given.objective, run.objective, named, unpaired),
        evaluation=_evaluation(given.evaluation, run.evaluation, named, is_new),
        train=replace(given.train, **train),
    )


def _dataset(given: DatasetConfig, run: DatasetConfig, named: Collection[str]) -> tuple[DatasetConfig, bool]:
    """Return the data to score, and whether it is from another source than the run's."""
    entry = _named_values(asdict(given), named, "dataset")
    is_new = any(key in entry and getattr(given, key) != getattr(run, key) for key in _SOURCE_KEYS)
    if is_new:
        run = replace(run, **{key: getattr(DatasetConfig(), key) for key in _SELECTION})
    merged = typed(DatasetConfig, _merged(asdict(run), entry), "dataset")
    dataset = overridden(run, merged, entry)
    if is_new and "kind" not in entry and _has_chats_for_pairs(dataset):
        say("These records are conversations and not pairs, so they are scored as with dataset=chat.")
        dataset = overridden(dataset, DatasetConfig(), {"kind": DatasetKind.chat})
    return dataset, is_new


def _has_chats_for_pairs(dataset: DatasetConfig) -> bool:
    """Tell whether a run on preference pairs is to be scored on a file of conversations, as is usual after DPO."""
    if dataset.kind is not DatasetKind.preference or dataset.transform or dataset._target_:
        return False
    from app.data.formats import RecordReader  # these import transformers, which a mistake need not wait for
    from app.data.prepare import open_rows
    from app.data.record import BadRecord
    from app.data.sources.fields import Tracked

    source = DataSources.of(dataset).to_score().held_out[0].config

    def is_read_by(config: DatasetConfig) -> bool:
        try:
            return any(RecordReader(config)(Tracked(row.fields())) is not None for _, row in open_rows(source).rows())
        except BadRecord:
            return False

    return not is_read_by(source) and is_read_by(DatasetConfig())


def _objective(given: ObjectiveConfig, run: ObjectiveConfig, named: Collection[str], unpaired: bool) -> ObjectiveConfig:
    if (given.name, given._target_) != (run.name, run._target_):
        if "objective.name" in named or "objective._target_" in named:
            return given
        if unpaired:
            say("The run's objective needs pairs, so these records are scored with objective=sft.")
            return given
    weight = given.balance_weight if "objective.balance_weight" in named else run.balance_weight
    # The run's commit of a frozen model, such as its teacher, does not apply to another model.
    stale = {revision_setting(key) for key, value in given.options.items() if value != run.options.get(key)}
    kept = {key: value for key, value in run.options.items() if key not in stale}
    return replace(run, balance_weight=weight, options=kept | given.options)


def _evaluation(
    given: EvaluationConfig, run: EvaluationConfig, named: Collection[str], new_data: bool
) -> EvaluationConfig:
    metrics = given.metrics if "evaluation.metrics" in named else run.metrics
    taken: dict[str, Any] = {"metrics": metrics}
    if metrics:
        records = run.records or (None if new_data else RECORDS_GENERATED_IN_TRAINING)
        taken |= {"records": records, "max_new_tokens": run.max_new_tokens, "batch_size": run.batch_size}
    if set(metrics) & set(PATTERN_METRICS):
        taken["pattern"] = run.pattern
    return replace(given, **{key: value for key, value in taken.items() if f"evaluation.{key}" not in named})


def _named_values(values: dict[str, Any], named: Collection[str], prefix: str) -> dict[str, Any]:
    """Return the part of a nested mapping that the user has named."""
    found = {}
    for key, value in values.items():
        if f"{prefix}.{key}" in named:
            found[key] = value
        elif isinstance(value, dict) and (inner := _named_values(value, named, f"{prefix}.{key}")):
            found[key] = inner
    return found


def _merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Apply nested changes. An empty mapping clears the one that it stands for."""
    merged = dict(values)
    for key, value in changes.items():
        is_nested = value and isinstance(value, dict) and isinstance(values.get(key), dict)
        merged[key] = _merged(values[key], value) if is_nested else value
    return merged
