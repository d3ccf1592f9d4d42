"""What a job did and how it went, in the words that its report and its model card share."""

import re
from pathlib import Path
from typing import NamedTuple

from app.config import Config
from app.config.monitor import metric_name
from app.report.metrics import Line, series

_TITLES = {
    "eval_exact_match": "Exact match",
    "eval_tool_call": "Tool calls right",
    "eval_reward_accuracy": "Held-out accuracy",
    "eval_loss": "Evaluation loss",
    "eval_token_accuracy": "Token accuracy",
    "eval_stop_rate": "Answers that stop",
    "loss": "Loss",
}
_SHARES = {"eval_exact_match", "eval_tool_call", "eval_reward_accuracy", "eval_token_accuracy", "eval_stop_rate"}


class Result(NamedTuple):
    title: str
    last: str
    last_step: str
    first: str | None
    """None if it was measured once."""
    first_step: str

    def __str__(self) -> str:
        before = f"{self.first} at step {self.first_step}; " if self.first else ""
        return f"{before}{self.last} at step {self.last_step}"


def title_of(key: str) -> str:
    return _TITLES.get(key, key.removeprefix("eval_"))


def task_keys(config: Config) -> list[str]:
    return [f"eval_{metric_name(spec)}" for spec in config.evaluation.metrics]


def headline(config: Config, lines: list[Line]) -> list[Result]:
    """The task's own metrics first."""
    found = []
    for key in dict.fromkeys([*task_keys(config), *_TITLES]):
        steps, values = series(lines, key)
        if values:
            first, last = (f"{value:.1%}" if key in _SHARES else f"{value:.4f}" for value in (values[0], values[-1]))
            found.append(Result(title_of(key), last, f"{steps[-1]:,}", first if values[1:] else None, f"{steps[0]:,}"))
    return found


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
    """A hub id as it is, and a local file without its folders."""
    path = Path(name).expanduser()
    return name if re.fullmatch(r"[\w.:-]+(/[\w.-]+)?", name) and not path.exists() else path.absolute().name
