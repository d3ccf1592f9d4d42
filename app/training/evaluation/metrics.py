"""`evaluation.metrics`: each scores one generated answer against the expected one."""

import copy
import functools
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from app import plugins
from app.config import EvaluationConfig
from app.config.monitor import metric_name
from app.data.chat.calls import MALFORMED
from app.data.chat.replies import ReplyReader
from app.messages import UserError


@dataclass(frozen=True)
class Attempt:
    """Texts are as the model writes them, with any reasoning and markers, and without the stop token."""

    origin: str
    record: dict[str, Any]
    prompt: str
    expected: str
    generated: str


Metric = Callable[[Attempt], float]


def build_metrics(config: EvaluationConfig, reader: ReplyReader) -> dict[str, Metric]:
    built_in: dict[str, Metric] = {
        "exact_match": functools.partial(_exact_match, reader, config.pattern),
        "tool_call": functools.partial(_tool_call, reader),
    }
    return {metric_name(spec): built_in.get(spec) or _users_own(spec) for spec in config.metrics}


def _exact_match(reader: ReplyReader, pattern: str | None, attempt: Attempt) -> float:
    expected, generated = (reader.text(reply, attempt.prompt) for reply in (attempt.expected, attempt.generated))
    if pattern is None:
        return (
            float(generated == expected) if expected else float(attempt.generated.strip() == attempt.expected.strip())
        )
    if (wanted := _extracted(pattern, expected)) is None:
        raise UserError(
            f"evaluation.pattern finds nothing in the expected answer of {attempt.origin}: {expected[-200:]!r}"
        )
    return float(_extracted(pattern, generated) == wanted)


def _extracted(pattern: str, text: str) -> str | None:
    """The last match's first group that took part, or else all of that match."""
    if not (matches := [match for match in re.finditer(pattern, text) if match[0]]):
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()


def _tool_call(reader: ReplyReader, attempt: Attempt) -> float:
    """Where no call is expected, it is right to make none."""
    if reader.calls is None:
        raise UserError(
            "tool_call cannot read calls in the syntax of this chat template. Write a function that can, and name it "
            "in evaluation.metrics as FILE.py:NAME."
        )
    expected, generated = (reader.tool_calls(reply) for reply in (attempt.expected, attempt.generated))
    if (MALFORMED.name, MALFORMED.arguments) in expected:  # some templates do not escape a string's quotes
        return float(reader.text(attempt.generated) == reader.text(attempt.expected))
    return float(sorted(map(_canonical, expected)) == sorted(map(_canonical, generated)))


def _canonical(call: tuple[str, object]) -> str:
    """Keys in order, and 1.0 as 1."""
    plain = json.loads(json.dumps(call, default=repr, skipkeys=True), parse_float=_whole_if_possible)
    return json.dumps(plain, sort_keys=True)


def _whole_if_possible(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _users_own(spec: str) -> Metric:
    function = plugins.load(spec, "evaluation.metrics")
    plugins.require_options(function, 3, {}, "evaluation.metrics")

    def metric(attempt: Attempt) -> float:
        try:
            value = function(copy.deepcopy(attempt.record), attempt.expected, attempt.generated)
        except Exception as error:
            raise UserError(f"{spec} raised {plugins.describe_error(error)} on {attempt.origin}.") from None
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise UserError(f"{spec} returned {value!r:.60} for {attempt.origin}. It must return a finite number.")
        return float(value)

    return metric
