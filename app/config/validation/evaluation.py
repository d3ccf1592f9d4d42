"""This module checks the settings for evaluation metrics, for monitoring them, and for exporting a checkpoint."""

import re

from app.config.schema import Config, EvaluationConfig, ExportConfig
from app.config.scores import BUILT_IN_METRICS, PATTERN_METRICS, metric_name, taken_names, users_metrics
from app.config.validation.keys import check_least, first_changed
from app.messages import UserError

_LEAST = {"records": 1, "max_new_tokens": 1, "batch_size": 1, "patience": 1}


def validate_evaluation(config: EvaluationConfig, reward: str | None = None) -> None:
    """`reward` is `generation.reward`, which also reads `evaluation.pattern`."""
    check_least(config, _LEAST, "evaluation.")
    if repeated := next((spec for spec in config.metrics if config.metrics.count(spec) > 1), None):
        raise UserError(f"evaluation.metrics has {repeated} twice. Remove one.")
    taken = taken_names(config.metrics)
    for spec in users_metrics(config.metrics):
        if (name := metric_name(spec)) == spec:
            raise UserError(
                f"evaluation.metrics has no metric {spec}. Write {', '.join(BUILT_IN_METRICS)} or FILE.py:NAME. The "
                "loss and token accuracy are always measured."
            )
        if name in taken:
            raise UserError(f"evaluation.metrics: the name {name} is taken. Give your function another.")
        taken.add(name)
    if not config.metrics and (key := first_changed(config, "records", "max_new_tokens", "batch_size")):
        raise UserError(f"evaluation.{key} is for metrics that generate. Set evaluation.metrics, or remove it.")
    if config.pattern is not None:
        if not {*config.metrics, reward} & {*PATTERN_METRICS}:
            raise UserError(
                "evaluation.pattern is for exact_match and classification. Add one of them to evaluation.metrics."
            )
        try:
            re.compile(config.pattern)
        except re.error as error:
            raise UserError(f"evaluation.pattern is not a regular expression: {error}.") from None


def validate_export(export: ExportConfig) -> None:
    if export.step is not None and export.step != "best" and not export.step.isdecimal():
        raise UserError(f"export.step is {export.step}. Set it to a step's number or to best, or leave it out.")


def validate_monitoring(config: Config, held_out: bool) -> None:
    """Refuse the export and monitoring settings that a training run cannot act on."""
    evaluation = config.evaluation
    if config.export.run is not None or config.export.step is not None:
        raise UserError("export.run and export.step are for app.export and app.evaluate. Remove them.")
    if not held_out and (key := first_changed(evaluation, "metrics", "monitor", "mode", "patience")):
        raise UserError(
            f"evaluation.{key} is set, but nothing is held out. Set dataset.eval_split or dataset.eval_path."
        )
    if evaluation.patience is not None and not config.train.eval_every:
        raise UserError("evaluation.patience needs periodic evaluation. Add train.eval_every=100, or another interval.")
