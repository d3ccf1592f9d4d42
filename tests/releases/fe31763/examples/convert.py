"""Functions for dataset.transform, for two forms that Spanloom does not read by itself."""

import json
from collections.abc import Iterator
from typing import Any

Row = dict[str, Any]


def calls_column(row: Row) -> Row:
    """The answer is a JSON list of calls, in a column of its own."""
    answer = {"role": "assistant", "tool_calls": json.loads(row["answers"])}
    return {"messages": [{"role": "user", "content": row["query"]}, answer], "tools": row["tools"]}


def tree(row: Row) -> Iterator[Row]:
    """Each message has `replies`. A record for each answer, with the path to it as context."""
    paths = [[row["prompt"]]]
    for path in paths:
        paths += [[*path, reply] for reply in path[-1].get("replies") or []]
        if path[-1]["role"] == "assistant":
            roles = ["assistant" if node["role"] == "assistant" else "user" for node in path]
            turns = [{"role": role, "content": node["text"]} for role, node in zip(roles, path, strict=True)]
            yield {"messages": [turn | {"train": turn is turns[-1]} for turn in turns]}
