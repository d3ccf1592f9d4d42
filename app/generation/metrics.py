"""Each metric of `evaluation.metrics` scores one generated answer against the expected answer."""

import copy
import functools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from app import plugins
from app.config import EvaluationConfig
from app.config.scores import BUILT_IN_METRICS, is_detail, metric_name
from app.data.chat.calls import UNREADABLE
from app.data.chat.replies import Reply, ReplyReader
from app.data.record import ToolCall
from app.generation.extraction import Extractor
from app.generation.json_answers import INVALID, json_scores, read_json
from app.generation.labels import LabelSet
from app.generation.numbers import final_number
from app.messages import UserError, say

_SCORE_NAME = re.compile(r"\w[\w.@+-]{0,79}")


@dataclass(frozen=True)
class Attempt:
    """The texts are as the model writes them, with any reasoning and markers, but without the stop token."""

    origin: str
    record: dict[str, Any]
    prompt: str
    expected: str | None
    """A bare prompt has no expected answer."""
    generated: str
    stopped: bool = True
    known_calls: Sequence[ToolCall] = ()
    """The record's own calls give the types of arguments, which some templates do not write."""


Scores = dict[str, float]
Metric = Callable[[Attempt], Scores]


def build_metrics(
    config: EvaluationConfig, reader: ReplyReader, labels: LabelSet | None = None, key: str = "evaluation.metrics"
) -> list[Metric]:
    """Without `labels`, the label set of `classification` is each answer's own expected label."""
    extract = None if config.pattern is None else Extractor(config.pattern)
    built_in: dict[str, Metric] = {
        "exact_match": functools.partial(_exact_match, reader, extract),
        "tool_call": functools.partial(_tool_call, reader),
        "number": functools.partial(_number, reader),
        "json": functools.partial(_json, reader),
        "classification": Classifier(reader, config.pattern, labels),
    }
    return [built_in.get(spec) or _custom_metric(spec, key) for spec in config.metrics]


def build_reward(spec: str, pattern: str | None, reader: ReplyReader) -> Callable[[Attempt], float]:
    """Return a metric's main score as `generation.reward`. In a user's dict that is `reward`, or else the first."""
    [metric] = build_metrics(EvaluationConfig([spec], pattern), reader, key="generation.reward")
    name = BUILT_IN_METRICS[spec][0] if spec in BUILT_IN_METRICS else None

    def reward(attempt: Attempt) -> float:
        nonlocal name
        scores = metric(attempt)
        if name is None and scores:
            name = "reward" if "reward" in scores else next(iter(scores))
            if len(scores) > 1 and name != "reward":
                say(f"The reward is {name}, the first score of {spec}. To use another, return it as `reward`.")
        if name is None or name not in scores:
            raise UserError(f"{spec} returned no {name or 'score'} for {attempt.origin}. Every answer needs a reward.")
        return scores[name]

    return reward


def _replies(reader: ReplyReader, attempt: Attempt) -> tuple[Reply, Reply, bool]:
    """Return the expected and the generated reply, and whether the model finished both its reasoning and its answer."""
    if attempt.expected is None:
        raise UserError(f"{attempt.origin} has no expected answer, which a built-in metric needs. Use a function.")
    expected = reader.read(attempt.expected, attempt.prompt, attempt.known_calls)
    generated = reader.read(attempt.generated, attempt.prompt, attempt.known_calls)
    return expected, generated, attempt.stopped and generated.reasoning_blocks <= expected.reasoning_blocks


def _not_found(subject: str, attempt: Attempt, expected: Reply, advice: str = "") -> UserError:
    return UserError(f"{subject} in the expected answer of {attempt.origin}: {expected.text[-200:]!r}{advice}")


def _exact_match(reader: ReplyReader, extract: Extractor | None, attempt: Attempt) -> Scores:
    expected, generated, finished = _replies(reader, attempt)
    if extract is None and expected.text:
        equal = generated.text == expected.text
    elif extract is None:
        equal = attempt.generated.strip() == (attempt.expected or "").strip()
    elif (wanted := extract(expected.text)) is not None:
        equal = extract(generated.text) == wanted
    else:
        raise _not_found("evaluation.pattern finds nothing", attempt, expected)
    return {"exact_match": float(finished and equal)}


def _number(reader: ReplyReader, attempt: Attempt) -> Scores:
    expected, generated, finished = _replies(reader, attempt)
    if (wanted := final_number(expected.text)) is None:
        advice = "\nEnd that answer with one plain number, leave it out with dataset.filter, or use exact_match."
        raise _not_found("The metric `number` finds no final number", attempt, expected, advice)
    found = final_number(generated.text) if finished else None
    return {"number": float(found == wanted), "number_found": float(found is not None)}


def _json(reader: ReplyReader, attempt: Attempt) -> Scores:
    expected, generated, finished = _replies(reader, attempt)
    if (wanted := read_json(expected.text)) is INVALID:
        advice = "\nMend that answer, or leave it out with dataset.filter."
        raise _not_found("The metric `json` finds no valid JSON", attempt, expected, advice)
    return json_scores(wanted, read_json(generated.text) if finished else INVALID)


class Classifier:
    """This is the metric `classification`. An answer's text, or what `pattern` selects in it, names a class."""

    def __init__(self, reader: ReplyReader, pattern: str | None, labels: LabelSet | None = None) -> None:
        self._reader = reader
        self._extract = None if pattern is None else Extractor(pattern)
        self._labels = labels

    def __call__(self, attempt: Attempt) -> Scores:
        label, predicted, _ = self.read(attempt)
        return {"accuracy": float(predicted == label), "outside_labels": float(predicted is None)}

    def read(self, attempt: Attempt) -> tuple[str, str | None, str]:
        """Return the expected label, the predicted one if the answer is a label, and the answer as it is counted."""
        expected, generated, finished = _replies(self._reader, attempt)
        if not (label := self._selected(expected.text)):
            subject = (
                "The metric `classification` finds no label"
                if self._extract is None
                else "evaluation.pattern finds nothing"
            )
            raise _not_found(subject, attempt, expected)
        answer = self._selected(generated.text)
        if answer and finished:
            predicted = (self._labels or LabelSet([label])).find(answer)
            return label, predicted, predicted or answer
        return label, None, f"{generated.text} ({'no label' if finished else 'unfinished'})".lstrip()

    def _selected(self, text: str) -> str:
        return text if self._extract is None else " ".join(self._extract(text) or ())


def _tool_call(reader: ReplyReader, attempt: Attempt) -> Scores:
    """Score whether the same calls were made, in any order. An unreadable call equals only the very same text."""
    if reader.calls is None:
        raise UserError(
            "tool_call cannot read calls in the syntax of this chat template. Write a function that can, and name it "
            "in evaluation.metrics as FILE.py:NAME."
        )
    expected, generated, finished = _replies(reader, attempt)
    right = finished and sorted(map(_canonical, expected.calls)) == sorted(map(_canonical, generated.calls))
    if not makes_call(expected):
        right = right and (generated.has_lead or not expected.has_lead)
        return {"tool_call": float(right), "tool_call_without_call": float(right)}
    wanted, called = (sorted(call.name for call in reply.calls) for reply in (expected, generated))
    named = right or (finished and called == wanted and UNREADABLE not in called)
    scores = {"tool_call": float(right), "tool_call_with_call": float(right), "tool_call_names": float(named)}
    return scores | ({"tool_call_arguments": float(right)} if named else {})


def makes_call(reply: Reply) -> bool:
    """Tell whether an expected reply makes a call. Bare JSON that only resembles one is a plain answer."""
    return any(call.name != UNREADABLE or not call.arguments["text"].startswith("{") for call in reply.calls)


def _canonical(call: ToolCall) -> str:
    """Serialize a call for comparison, with its keys sorted and with 1.0 written as 1."""
    written = json.dumps([call.name, call.arguments], default=repr, skipkeys=True)
    return json.dumps(json.loads(written, parse_float=_whole_if_possible), sort_keys=True)


def _whole_if_possible(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _custom_metric(spec: str, key: str) -> Metric:
    function = plugins.load(spec, key)
    plugins.require_options(function, 3, {}, key)

    def metric(attempt: Attempt) -> Scores:
        try:
            result = function(copy.deepcopy(attempt.record), attempt.expected, attempt.generated)
        except Exception as error:
            raise UserError(f"{spec} raised {plugins.describe_error(error)} on {attempt.origin}.") from None
        scores = result if isinstance(result, Mapping) else {metric_name(spec): result}
        for name, value in scores.items():
            if scores is result and (not isinstance(name, str) or not _SCORE_NAME.fullmatch(name) or is_detail(name)):
                raise UserError(f"{spec} returned a score named {name!r:.60}. Name it with letters, digits and _.")
            if not _is_finite(value):
                shown = "a huge number" if isinstance(value, int) else f"{value!r:.60}"
                raise UserError(
                    f"{spec} returned {shown}{f' as {name}' if scores is result else ''} for {attempt.origin}. It "
                    "must return a finite number, or a dict of them."
                )
        return {name: float(value) for name, value in scores.items()}

    return metric


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
