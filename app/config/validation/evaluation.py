"""Checks of what is measured, and of what follows the measurements."""

import re

from app.config.monitor import BUILT_IN_METRICS, metric_name
from app.config.schema import Config, EvaluationConfig, ExportConfig
from app.config.validation.keys import check_least, first_changed
from app.messages import UserError

_LEAST = {"records": 1, "max_new_tokens": 1, "batch_size": 1, "patience": 1}
# Names that metrics.jsonl or records.jsonl has already.
_TAKEN = {
    "loss",
    "token_accuracy",
    "stop_rate",
    "record",
    "origin",
    "set",
    "stopped",
    "prompt",
    "expected",
    "generated",
    "answers",
}


def validate_evaluation(config: EvaluationConfig) -> None:
    check_least(config, _LEAST, "evaluation.")
    names = [metric_name(spec) for spec in config.metrics]
    for spec, name in zip(config.metrics, names, strict=True):
        if spec == name and spec not in BUILT_IN_METRICS:
            raise UserError(
                f"evaluation.metrics has no metric {spec}. Write {', '.join(BUILT_IN_METRICS)} or FILE.py:NAME. The "
                "loss and token accuracy are always measured."
            )
        if name in _TAKEN or names.count(name) > 1:
            raise UserError(f"evaluation.metrics: the name {name} is taken. Give your function another.")
    if not names and (key := first_changed(config, "records", "max_new_tokens", "batch_size")):
        raise UserError(f"evaluation.{key} is for metrics that generate. Set evaluation.metrics, or remove it.")
    if config.pattern is not None:
        if "exact_match" not in config.metrics:
            raise UserError("evaluation.pattern is for exact_match. Add evaluation.metrics=[exact_match].")
        try:
            re.compile(config.pattern)
        except re.error as error:
            raise UserError(f"evaluation.pattern is not a regular expression: {error}.") from None


def validate_export(export: ExportConfig) -> None:
    if export.step is not None and export.step != "best" and not export.step.isdecimal():
        raise UserError(f"export.step is {export.step}. Set it to a step's number or to best, or leave it out.")


def validate_monitoring(config: Config, held_out: bool) -> None:
    """For a run that trains."""
    evaluation = config.evaluation
    if config.export.run is not None or config.export.step is not None:
        raise UserError("export.run and export.step are for app.export and app.evaluate. Remove them.")
    if not held_out and (key := first_changed(evaluation, "metrics", "monitor", "mode", "patience")):
        raise UserError(
            f"evaluation.{key} is set, but nothing is held out. Set dataset.eval_split or dataset.eval_path."
        )
    if evaluation.patience is not None and not config.train.eval_every:
        raise UserError("evaluation.patience needs periodic evaluation. Add train.eval_every=100, or another interval.")
