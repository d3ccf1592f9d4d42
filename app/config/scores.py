"""This module names the scores that each entry of `evaluation.metrics` logs. The names are without `eval_`."""

import re
import zlib
from collections.abc import Sequence

CALL_DETAILS = ("tool_call_with_call", "tool_call_names", "tool_call_arguments", "tool_call_without_call")
"""`tool_call` also gives these scores, each for the answers that it applies to."""
BUILT_IN_METRICS = {
    "exact_match": ("exact_match",),
    "tool_call": ("tool_call", *CALL_DETAILS),
    "number": ("number", "number_found"),
    "json": ("json", "json_valid", "json_fields"),
    "classification": ("accuracy", "macro_f1", "outside_labels"),
}
"""Each metric gives these scores. The first says whether an answer is right."""
PATTERN_METRICS = ("exact_match", "classification")
"""These metrics read the part of an answer that `evaluation.pattern` selects."""

# A user's score cannot take a name that metrics.jsonl or records.jsonl has already.
_ALWAYS_LOGGED = ("loss", "token_accuracy", "stop_rate")
_RECORD_FIELDS = ("record", "origin", "set", "stopped", "prompt", "expected", "generated", "answers")
_DETAILS = ("precision.", "recall.", "json_field.")
_DETAIL_CHARACTERS = 80


def metric_name(spec: str) -> str:
    """Return the name of a built-in metric or of a user's function."""
    return re.split("[:.]", spec)[-1]


def users_metrics(specs: Sequence[str]) -> list[str]:
    return [spec for spec in specs if spec not in BUILT_IN_METRICS]


def built_in_scores(specs: Sequence[str]) -> list[str]:
    return [name for spec in specs for name in BUILT_IN_METRICS.get(spec, ())]


def taken_names(specs: Sequence[str]) -> set[str]:
    """Return the names that a user's score cannot have beside these metrics."""
    labels = ("label", "predicted") if "classification" in specs else ()
    return {*_ALWAYS_LOGGED, *_RECORD_FIELDS, *built_in_scores(specs), *labels}


def detail_name(score: str, subject: str) -> str:
    """Name the score of one class or field, in characters that every logger takes and that are no markup.

    A subject that has other characters, or is long, ends in a checksum that keeps it apart from similar ones.
    """
    words = re.findall(r"[\w-]+(?:[ .][\w-]+)*", subject)
    plain = "_".join(words)[:_DETAIL_CHARACTERS]
    checksum = zlib.crc32(subject.encode(errors="backslashreplace"))
    return f"{score}.{plain}" if words == [subject] == [plain] else f"{score}.{plain}-{checksum:08x}"


def is_detail(name: str) -> bool:
    """Tell whether a score is that of one class or field. The name may begin with `eval_`."""
    return name.removeprefix("eval_").startswith(_DETAILS)


def is_error(name: str, specs: Sequence[str]) -> bool:
    """Tell by a score's name whether lower is better. A class may be called `loss`, and its recall is no loss."""
    if name == "outside_labels":
        return "classification" in specs
    return name.endswith("loss") and not is_detail(name)
