"""Write a peer's data sets as Spanloom's sources: one alone, or a blend, with what is held out."""

import glob
import itertools
import math
import os
import re
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from app.config import DatasetConfig
from app.config.splits import Split
from app.convert.ledger import MISSING, Ledger
from app.convert.reading import number, text, whole, words
from app.messages import UserError

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Spanloom reads messages under these names without being told.
MESSAGE_KEYS = {"role": ["role", "from"], "content": ["content", "value"]}
ROLES = {
    "system": ["system"],
    "user": ["user", "human"],
    "assistant": ["assistant", "gpt", "model", "bot", "ai"],
    "tool": ["tool", "observation", "function_response", "ipython"],
    "function": ["function_call", "tool_call"],
}
OTHER_MESSAGES = "Spanloom does not read messages by this name. Rename it in a dataset.transform."
_MOST_SOURCES = 256
_MOST_COUNTED = 10_000
_FILE_TYPES = ("json", "csv", "parquet", "text")
_CHAT_DIFFERENCE = (
    "A conversation ends at its last stop token, so a line break that the template writes after it is not trained. "
    "Nor are tool results. Without dataset.parse_special_tokens, a special token that a message spells stays text."
)
_INHERITED = [f"columns.{name}" for name in vars(DatasetConfig().columns)]
_INHERITED += ["as_chat", "alpaca.with_input", "alpaca.without_input", "prompt_template", "system", "rendering"]
_INHERITED += ["train_on.prompts", "train_on.history", "overlong", "concatenate", "parse_special_tokens"]


@dataclass(frozen=True)
class Source:
    """A source is the place in the recipe for one data set's settings."""

    ledger: Ledger
    prefix: str

    def set(self, key: str, value: Any, *names: str) -> None:
        self.ledger.set(f"{self.prefix}.{key}", value, *names)

    def get(self, key: str) -> Any:
        return self.ledger.settings.get(f"{self.prefix}.{key}")

    def copy(self, key: str, name: str) -> None:
        if (value := self.ledger.get(name, text)) is not None:
            self.set(key, value, name)

    def first_rows(self, most: int) -> list[Any] | None:
        """Return the first rows of a source that is on this machine, or None. The hub is never asked."""
        from app.data.sources.locate import open_source  # this imports pyarrow

        path = self.get("path")
        if path == MISSING or not (os.path.exists(path) or glob.glob(os.path.expanduser(path))):
            return None
        config = DatasetConfig(path=path, config_name=self.get("config_name"))
        try:
            rows = open_source(config, Split.parse(self.get("split") or "train").name).rows()
            return [row for _, row in itertools.islice(rows, most)]
        except UserError:  # training says what is wrong with it
            return None


def sources(ledger: Ledger, names: list[str], held_out: bool = False) -> list[Source]:
    """Return a source for each name. A lone training source is `dataset` itself."""
    if len(names) > _MOST_SOURCES:
        raise UserError(f"The config lists {len(names):,} data sets, and at most {_MOST_SOURCES} can be converted.")
    if len(names) == 1 and not held_out:
        return [Source(ledger, "dataset")]
    keys = [re.sub(r"\W+", "_", Path(name).stem, flags=re.ASCII).strip("_") or "data" for name in names]
    keys = [key if keys.count(key) == 1 and key[0].isalpha() else f"set{at}_{key}" for at, key in enumerate(keys, 1)]
    return [Source(ledger, f"dataset.{'eval_sets' if held_out else 'blend'}.{key}") for key in keys]


def without_data(ledger: Ledger, name: str, reason: str = "The config names no data. Set dataset.path.") -> None:
    ledger.refuse(reason, name)
    ledger.set("dataset.path", MISSING)


def entry_names(ledger: Ledger, name: str) -> tuple[list[str], list[str]]:
    """Open a list of data sets. Return each entry's name in the ledger, and a name for its source."""
    entries = ledger.open(name) if isinstance(ledger.given.get(name), list) else []
    for entry in entries:
        ledger.open(entry)
    files = [ledger.get(f"{entry}.data_files", words) or [ledger.get(f"{entry}.path", text, "")] for entry in entries]
    return entries, [own[0] for own in files]


def locate(source: Source, entry: str) -> None:
    """Translate an entry that holds the arguments of `datasets.load_dataset`."""
    ledger = source.ledger
    path = ledger.get(f"{entry}.path", text)
    files = ledger.get(f"{entry}.data_files", words, [])
    if path is None:
        ledger.refuse("A data set needs a path.", f"{entry}.path")
    elif len(files) > 1:
        ledger.refuse("dataset.path is one file, folder or glob. Give each file an entry.", f"{entry}.data_files")
    elif files and (path in _FILE_TYPES or os.path.exists(files[0]) or path == files[0]):
        path = files[0]
    elif files and os.path.isdir(path):
        path = str(Path(path, files[0]))
    elif files:
        ledger.refuse("Spanloom takes a hub data set's files by its subset. Download the file.", f"{entry}.data_files")
    source.set("path", path or MISSING, f"{entry}.path", f"{entry}.data_files")
    for key, name in (("config_name", "name"), ("revision", "revision"), ("split", "split")):
        source.copy(key, f"{entry}.{name}")
    with_split_files(source)


def with_split_files(source: Source) -> None:
    path, split = split_files(source.get("path"), source.get("split") or "train")
    source.set("path", path)
    if source.get("split"):
        source.set("split", split)


def split_files(path: str, split: str) -> tuple[str, str]:
    """Return Spanloom's path and split. `datasets` finds a folder's splits by their files' names, and Spanloom not."""
    folder = Path(os.path.expanduser(path))
    name, bracket, bounds = split.partition("[")
    if not os.path.isdir(folder) or not name.isidentifier() or is_described(folder):
        return path, split
    for pattern in (f"{name}/*", f"data/{name}*", f"{name}*", f"*[-_.]{name}*"):
        if files := sorted(folder.glob(pattern)):
            own = str(files[0]) if len(files) == 1 else f"{glob.escape(str(folder))}/{pattern}"
            return own, f"train{bracket}{bounds}"
    return path, split


def is_described(folder: Path) -> bool:
    """Tell whether a folder names its own splits, as one from `save_to_disk` or with a data set's card does."""
    card = folder / "README.md"
    is_saved = any((folder / file).exists() for file in ("dataset_dict.json", "state.json"))
    return is_saved or (card.is_file() and b"\nconfigs:" in card.read_bytes())


def hold_out(ledger: Ledger, name: str, trained: list[Source]) -> bool:
    """Translate a share or a number of the training records that is held out. Tell whether any are."""
    size = ledger.get(name, number, 0)
    if size <= 0:
        return False
    size = size if size < 1 else max(1, int(size) // len(trained))
    for source in trained:
        _hold_out(source, name, size)
    return True


def _hold_out(source: Source, name: str, size: int | float) -> None:
    ledger = source.ledger
    split = re.fullmatch(r"([\w.]+)(?:\[0?:(\d+%?)\])?", source.get("split") or "train")
    if split is None or (ledger.settings.get("dataset.streaming") and size < 1):
        ledger.refuse("Spanloom cannot take this from such a slice or stream. Set dataset.eval_split.", name)
        return
    base, end = split.groups()
    limit = source.get("max_records")
    counted = limit or _MOST_COUNTED
    rows = None if end or ledger.settings.get("dataset.streaming") else source.first_rows(counted + 1)
    total = len(rows) if rows and len(rows) <= counted else None
    if limit and not total:
        end = str(limit)
    if size >= 1:
        bound = str(size)
    elif total or (end and not end.endswith("%")):
        bound = str(math.ceil(size * (total or int(end))))  # as `datasets` rounds
    else:
        bound = f"{size * float((end or '100').rstrip('%')):.6f}".rstrip("0").rstrip(".") + "%"
    source.set("eval_split", f"{base}[:{bound}]", name)
    source.set("split", f"{base}[{bound}:{end or ''}]", name)
    if end is None and not ledger.settings.get("dataset.streaming"):
        source.set("shuffle_seed", ledger.get("seed", whole, 42), name)
        ledger.differences.append("Other records may be held out, as each source is sliced by itself.")
    else:
        ledger.differences.append("The first records are held out, and not a random choice.")


def finish(ledger: Ledger, trained: list[Source], held_out: list[Source]) -> None:
    """Choose the dataset group, and keep a held-out set from inheriting what only the training source has."""
    settings = ledger.settings
    for source in [*trained, *held_out]:
        kind = source.get("kind")
        if kind not in ("chat", "indexed") and not source.get("as_chat"):  # plain text may be a rendered chat
            source.set("parse_special_tokens", True, "parse_special_tokens")
        if kind in ("preference", "feedback"):
            ledger.differences.append("A record longer than dataset.max_length is left out and counted, and not cut.")
        if kind not in ("text", "indexed", "alpaca") or source.get("as_chat"):
            ledger.differences.append(_CHAT_DIFFERENCE)
    for source in held_out:
        for key in _INHERITED:
            if f"dataset.{key}" in settings and source.get(key) is None:
                default = attrgetter(key)(DatasetConfig())
                source.set(key, default if key != "overlong" or source.get("kind") != "text" else "split")
    settings["dataset"] = trained[0].get("kind") if trained else "chat"
    settings.pop("dataset.kind", None)
