"""Report the fields that no format read, each with its name and the setting that would use it."""

import functools
import re
import shlex
from collections.abc import Collection
from typing import Any

from app.config import DatasetConfig, DatasetKind
from app.config.validation.dataset import COLUMNS_OF_KIND
from app.data.formats.columns import USUAL_NAMES
from app.data.issues import DataIssue, Finding
from app.data.sources.fields import Tracked, cell_value

# These names say where a record came from or how an API handled it, and nothing about what to train.
_BOOKKEEPING = re.compile(
    r"(.*[_ -])?(id|ids|uuid|idx|index|hash|source|url|dataset|subset|split|category|domain|topic|tags?|licen[cs]e"
    r"|lang|language|date|time|timestamp|model|meta|metadata|version|author|usage|type)"
    r"|name|(created|updated)(_at)?|unnamed: \d+|__index_level_\d+__|"
    r"|object|status|signature|cache_control|annotations|logprobs|example|parallel_tool_calls|(finish|stop)_reason"
    r"|schemaversion|modelid|thought_?signature|cachepoint"
)
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "incomplete")
_ENDINGS = ("finish_reason", "stop_reason", "status")
# Each pattern matches other names that datasets give to an optional column.
_LIKELY_NAMES = {
    "system": re.compile("system|persona|^instructions$"),
    "tools": re.compile("tools|functions|apis"),
    "input": re.compile("context|passage|document|input|text|article"),
}


class UnreadFields:
    def __init__(self, config: DatasetConfig, template: str, read_elsewhere: Collection[str]) -> None:
        """`read_elsewhere` are the columns that `dataset.filter` names."""
        self._config, self._elsewhere = config, {name.lower() for name in read_elsewhere}
        self._template_reads = functools.lru_cache(1024)(
            lambda key: bool(re.search(rf"""\.{re.escape(key)}\b|["']{re.escape(key)}["']""", template))
        )

    def __call__(self, row: Tracked) -> set[Finding | DataIssue]:
        """Return the row's findings. Each counts once for a record, however many of its messages have the field."""
        found: set[Finding | DataIssue] = set()
        for owner, key, value in row.unread():
            name = key.strip().lower()
            is_column = owner.level == row.level
            dotted = owner.prefix + key
            is_filtered = is_column and dotted.strip().lower().partition(".")[0] in self._elsewhere
            if is_filtered or (key in owner.passed_on and self._template_reads(key)):
                continue
            if name in _ENDINGS and isinstance(value, str) and value in _CUT_OFF:
                found.add(DataIssue.CUT_OFF)
            elif _BOOKKEEPING.fullmatch(name):
                found.add(DataIssue.BOOKKEEPING.about(f"{dotted:.60}"))
            else:
                advice = self._advice(dotted, value) if is_column else "to use it, set dataset.transform"
                found.add(DataIssue.UNREAD.about(owner.level, f"{dotted:.60}", advice))
        return found

    def _advice(self, key: str, value: Any) -> str:
        config, name = self._config, key.strip().lower()
        if name == "history" and "prompt" in COLUMNS_OF_KIND[config.kind] and not config.as_chat:
            return "to put it in the prompt, add dataset.as_chat=true"
        if name in USUAL_NAMES["rejected"] and config.kind is not DatasetKind.preference:
            return "to train on the pairs, add dataset=preference objective=dpo"
        first = value[0] if isinstance(value, list) else value
        if isinstance(first, dict) and "bytes" in first:
            return "if it holds images, rename it to `images` in a dataset.transform"
        for column, likely in _LIKELY_NAMES.items():
            if column in COLUMNS_OF_KIND[config.kind] and likely.search(name) and not getattr(config.columns, column):
                return f"to use it, add {shlex.quote(f'dataset.columns.{column}={key:.60}')}"
        if isinstance(cell_value(value) if isinstance(value, str) and len(value) < 32 else value, int | float):
            return "to choose records by it, set dataset.filter"
        return "to use it, set dataset.columns.* or dataset.transform"
