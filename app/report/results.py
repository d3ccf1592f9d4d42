"""This module words a job's results, for its report and its model card alike."""

import re
from pathlib import Path
from typing import NamedTuple

from app.config import Config
from app.config.monitor import Monitor
from app.config.scores import BUILT_IN_METRICS, built_in_scores, is_detail, metric_name, users_metrics
from app.messages import without_secrets
from app.report.metrics import Line, series

_TITLES = {
    "eval_exact_match": "Exact match",
    "eval_tool_call_with_call": "Tool calls right",
    "eval_tool_call_names": "Tool names right",
    "eval_tool_call_arguments": "Arguments right, where the names are",
    "eval_tool_call_without_call": "No call where none is expected",
    "eval_tool_call": "Turns right, with or without a call",
    "eval_number": "Number right",
    "eval_number_found": "Answers with a final number",
    "eval_json": "JSON right",
    "eval_json_valid": "JSON valid",
    "eval_json_fields": "JSON fields right",
    "eval_accuracy": "Accuracy",
    "eval_macro_f1": "Macro-F1",
    "eval_outside_labels": "Answers that are no label",
    "eval_reward_accuracy": "Held-out reward accuracy",
    "eval_loss": "Evaluation loss",
    "eval_token_accuracy": "Token accuracy",
    "eval_stop_rate": "Answers that stop",
    "loss": "Loss",
}
_DETAIL_TITLES = {"eval_precision": "Precision of", "eval_recall": "Recall of", "eval_json_field": "JSON field"}
# Every job has these, so they follow those of its task and its objective.
_USUAL_KEYS = ("eval_loss", "eval_token_accuracy", "eval_stop_rate", "loss")
# Turns without a call are easy to get right, so the score over all turns comes last.
_CALL_KEYS = [key for key in _TITLES if key.startswith("eval_tool_call")]


class Result(NamedTuple):
    title: str
    last: str
    last_step: str
    first: str | None
    """The first value is None if the metric was measured only once."""
    first_step: str
    best: str | None = None
    """The metric that `checkpoint.keep_best` follows also has its best value, with the step."""

    def __str__(self) -> str:
        before = f"{self.first} at step {self.first_step}; " if self.first else ""
        best = f"; best {self.best}" if self.best else ""
        return f"{before}{self.last} at step {self.last_step}{best}"


def title_of(key: str, config: Config | None = None) -> str:
    """With the config, a user's score keeps its own name even if a built-in metric has the same."""
    metric, _, held_out = key.partition("/")
    title = metric.removeprefix("eval_")
    if is_detail(metric):
        kind, _, subject = metric.partition(".")
        title = f"{_DETAIL_TITLES[kind]} {subject}"
    elif config is None or not _is_users(metric, config):
        title = _TITLES.get(metric, title)
    return title + (f" ({held_out})" if held_out else "")


def is_share(key: str, config: Config) -> bool:
    """Tell whether a metric is shown as a percentage."""
    metric = key.partition("/")[0]
    is_known = metric in _TITLES or is_detail(metric) or metric.endswith("_accuracy")
    return is_known and metric not in ("eval_loss", "loss") and not _is_users(metric, config)


def _is_users(metric: str, config: Config) -> bool:
    specs = config.evaluation.metrics
    name = metric.removeprefix("eval_")
    is_spanlooms = metric in (*_USUAL_KEYS, "eval_reward_accuracy") or name in built_in_scores(specs) or is_detail(name)
    return bool(users_metrics(specs)) and not is_spanlooms


def task_keys(config: Config) -> list[str]:
    """Return the keys that `evaluation.metrics` is known to log. A function that returns a dict logs others."""
    keys = []
    for spec in config.evaluation.metrics:
        names = BUILT_IN_METRICS.get(spec, [metric_name(spec)])
        keys += _CALL_KEYS if spec == "tool_call" else [f"eval_{name}" for name in names]
    return keys


def main_keys(lines: list[Line]) -> list[str]:
    """Return the keys of the task's and the objective's own held-out metrics, over all sets and without details."""
    keys = dict.fromkeys(key for line in lines if "eval_loss" in line for key in line if key.startswith("eval_"))
    return [key for key in keys if "/" not in key and not is_detail(key) and key not in _USUAL_KEYS]


def _shown_keys(config: Config, lines: list[Line]) -> list[str]:
    return list(dict.fromkeys([*task_keys(config), *main_keys(lines), *_USUAL_KEYS]))


def headline(config: Config, lines: list[Line]) -> list[Result]:
    """Return the first and last value of each main metric, beginning with those of `evaluation.metrics`."""
    monitor = Monitor.of(config.evaluation)
    best = monitor.best(lines) if config.checkpoint.keep_best else None
    found = []
    for key in dict.fromkeys([*_shown_keys(config, lines), monitor.key]):
        steps, values = series(lines, key)
        if not values:
            continue
        first = _shown(key, values[0], config) if values[1:] else None
        result = Result(
            title_of(key, config), _shown(key, values[-1], config), f"{steps[-1]:,}", first, f"{steps[0]:,}"
        )
        if best is not None and first is not None and key == monitor.key:
            result = result._replace(best=f"{_shown(key, best[key], config)} at step {best['step']:,}")
        found.append(result)
    return found


def _shown(key: str, value: float | None, config: Config) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if is_share(key, config) else f"{value:.4f}"


def set_table(config: Config, line: Line) -> list[list[str]]:
    """Return an evaluation's metrics with a column for each named set, or nothing if no set has a name."""
    if not (sets := _set_suffixes(line)):
        return []
    table = [["Metric", "All", *(suffix[1:] for suffix in sets)]]
    for key in filter(line.__contains__, _shown_keys(config, [line])):
        table.append([title_of(key, config), *(_shown(key, line.get(key + own), config) for own in ("", *sets))])
    return table


def field_table(config: Config, line: Line) -> list[list[str]]:
    """Return the share of right values for each JSON field, from the worst field."""
    prefix = "eval_json_field."
    sets = _set_suffixes(line)
    keys = sorted((key for key in line if key.startswith(prefix) and "/" not in key), key=line.__getitem__)
    rows = [
        [key.removeprefix(prefix), *(_shown(key, line.get(key + own), config) for own in ("", *sets))] for key in keys
    ]
    return [["Field", "Right", *(suffix[1:] for suffix in sets)], *rows] if rows else []


def _set_suffixes(line: Line) -> list[str]:
    return [key.removeprefix("eval_loss") for key in line if key.startswith("eval_loss/")]


def summary(config: Config, lines: list[Line]) -> dict[str, str]:
    steps = [line for line in lines if "loss" in line]
    found = {"Steps": f"{lines[-1]['step']:,}" + (", when it stopped early" if "stopped_early" in lines[-1] else "")}
    found |= {result.title: str(result) for result in headline(config, lines)}
    if not steps:
        return found
    tokens, seconds = (sum(line[key] for line in steps) for key in ("tokens", "seconds"))
    found["Tokens"] = f"{tokens:,}, of which {sum(line['supervised_tokens'] for line in steps):,} supervised"
    saved = share_saved(steps)
    found["Saved by sharing" if saved >= 0 else "Added by padding"] = f"{abs(saved):.1%} of those tokens"
    return found | {"Time in steps": f"{seconds:,.0f} s, at {tokens / seconds:,.0f} tokens a second"}


def share_saved(steps: list[Line]) -> float:
    return 1 - sum(line["computed_tokens"] for line in steps) / sum(line["tokens"] for line in steps)


def data_names(config: Config) -> list[str]:
    dataset = config.dataset
    paths = [entry.get("path", dataset.path) for entry in dataset.blend.values()] or [dataset.path]
    return [short_name(path) for path in paths if path]


def short_name(name: str) -> str:
    """Return a hub id as it is, and a local path without its folders."""
    name = without_secrets(name)
    path = Path(name).expanduser()
    return name if re.fullmatch(r"[\w.:-]+(/[\w.-]+)?", name) and not path.exists() else path.absolute().name
