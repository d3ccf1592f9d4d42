"""What is said of the fields that were not read: each one's name, and the setting that would use it."""

import functools
import re
import shlex
from collections.abc import Collection
from typing import Any

from app.config import DatasetConfig
from app.config.validation.dataset import COLUMNS_OF_KIND
from app.data.issues import DataIssue, Finding
from app.data.sources.fields import cell_value
from app.data.sources.tracking import Tracked

# Names that say where a record came from or how an API handled it, and nothing about what to train.
_BOOKKEEPING = re.compile(
    r"(.*[_ -])?(id|ids|uuid|idx|index|hash|source|url|dataset|subset|split|category|domain|topic|tags?|licen[cs]e"
    r"|lang|language|date|time|timestamp|model|meta|metadata|version|author|usage|type)"
    r"|name|(created|updated)(_at)?|unnamed: \d+|__index_level_\d+__|"
    r"|object|status|signature|cache_control|annotations|logprobs|example|parallel_tool_calls|(finish|stop)_reason"
)
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "incomplete")
_ENDINGS = ("finish_reason", "stop_reason", "status")
# For each optional column, names that people also give it.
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
        """Each counts once for a record, however many of its messages have it."""
        found: set[Finding | DataIssue] = set()
        for owner, key, value in row.unread():
            name = key.strip().lower()
            if (owner.level == row.level and name in self._elsewhere) or (
                key in owner.passed_on and self._template_reads(key)
            ):
                continue
            if name in _ENDINGS and isinstance(value, str) and value in _CUT_OFF:
                found.add(DataIssue.CUT_OFF)
            elif _BOOKKEEPING.fullmatch(name):
                found.add(DataIssue.BOOKKEEPING.about(f"{key:.60}"))
            else:
                advice = self._advice(key, value) if owner.level == row.level else "to use it, set dataset.transform"
                found.add(DataIssue.UNREAD.about(owner.level, f"{key:.60}", advice))
        return found

    def _advice(self, key: str, value: Any) -> str:
        config, name = self._config, key.strip().lower()
        if name == "history" and "prompt" in COLUMNS_OF_KIND[config.kind] and not config.as_chat:
            return "to put it in the prompt, add dataset.as_chat=true"
        for column, likely in _LIKELY_NAMES.items():
            if column in COLUMNS_OF_KIND[config.kind] and likely.search(name) and not getattr(config.columns, column):
                return f"to use it, add {shlex.quote(f'dataset.columns.{column}={key:.60}')}"
        if isinstance(cell_value(value) if isinstance(value, str) and len(value) < 32 else value, int | float):
            return "to choose records by it, set dataset.filter"
        return "to use it, set dataset.columns.* or dataset.transform"
