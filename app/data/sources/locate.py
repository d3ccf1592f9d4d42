"""This module opens what `dataset.path` names: files, a `save_to_disk` folder, or a hub data set."""

import glob
import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from app.config import DatasetConfig, DatasetKind
from app.data.sources.card import NO_CARD, CardOptions
from app.data.sources.files import FORMATS, PLAIN_TEXT, file_format, read_rows
from app.data.sources.hub import Downloaded, load_split, require_split, streamable_files
from app.data.sources.rows import Row, rows_at_once, table_row
from app.data.sources.token_files import TOKEN_SUFFIXES, find_token_files, open_token_files
from app.messages import UserError, first_line, warn

BUNDLED = "bundled:"
_SAMPLES = Path(__file__).parents[2] / "samples"
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif|p[bgp]m)\Z", re.I)
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|valid|validation|val|eval|dev)(?![a-z])")

Indices = NDArray[np.int64]


class Source(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Return the files' names, for use in messages."""

    def fingerprint(self) -> str:
        """Return a string that changes whenever the contents do."""

    def count(self) -> int: ...

    def rows(self, indices: Indices | None = None) -> Iterator[tuple[int, Row]]:
        """Yield the rows at these ascending 0-based indices, or all rows, each with its file's index in `names`."""


@dataclass(frozen=True)
class Files:
    paths: Sequence[Path]
    names: Sequence[str]
    delimiter: str | None
    card: CardOptions = NO_CARD

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.delimiter if self.card == NO_CARD else (self.delimiter, self.card)).encode())
        for path, name in zip(self.paths, self.names, strict=True):
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest() + str(file_format(name)).encode())
            except OSError as error:
                raise UserError(f"Could not read {name}: {error.strerror}.") from None
        return digest.hexdigest()

    def count(self) -> int:
        return sum(1 for _ in self.rows())

    def rows(self, indices: Indices | None = None) -> Iterator[tuple[int, Row]]:
        files = enumerate(zip(self.paths, self.names, strict=True))
        rows = ((index, row) for index, file in files for row in read_rows(*file, self.delimiter, self.card))
        if indices is None:
            yield from rows
            return
        numbered = enumerate(rows)
        for wanted in indices:
            if (found := next((row for index, row in numbered if index == wanted), None)) is None:
                raise changed_while_read(self.names)
            yield found


@dataclass(frozen=True)
class Table:
    """This source wraps a `datasets.Dataset`. A row's "line" is its number in the table."""

    table: Any
    names: Sequence[str]

    def fingerprint(self) -> str:
        stats = [Path(file["filename"]).stat() for file in self.table.cache_files]
        return f"{self.table._fingerprint}{[(stat.st_size, stat.st_mtime_ns) for stat in stats]}"

    def count(self) -> int:
        return len(self.table)

    def rows(self, indices: Indices | None = None) -> Iterator[tuple[int, Row]]:
        indices = np.arange(len(self.table)) if indices is None else indices
        at_once = rows_at_once(self.table.data.nbytes, len(self.table))
        for start in range(0, len(indices), at_once):
            chunk = indices[start : start + at_once].tolist()
            for index, row in zip(chunk, self.table.with_format("arrow")[chunk].to_pylist(), strict=True):
                yield 0, table_row(index + 1, row)


def changed_while_read(names: Sequence[str]) -> UserError:
    which = names[0] if len(names) == 1 else f"One of {len(names):,} files, from {names[0]} on,"
    return UserError(f"{which} changed while it was being tokenized. Run again once it is completely written.")


def open_source(config: DatasetConfig, split: str) -> Source:
    name, path = config.path or "", _path(config)
    tokens = find_token_files(name) if config.kind is DatasetKind.indexed else []
    if not tokens and config.token_type is not None:
        raise UserError(f"dataset.token_type is for flat .bin files, and {name} names none.")
    if not tokens and _is_hub(path, name):
        return _from_hub(config, str(path), split)
    _require_local(config)
    if _is_saved(path):
        return _from_disk(path, name, split)
    require_split(name, split, ["train"])
    if tokens:
        return open_token_files(tokens, config)
    paths = _data_files(path, name, config.kind)
    if path.is_file():
        return Files(paths, [path.name if name.startswith(BUNDLED) else name], config.delimiter)
    return Files(paths, [str(path) for path in paths], config.delimiter)


def list_files(config: DatasetConfig, split: str) -> tuple[list[str], CardOptions]:
    """Return the paths or URLs of a source's files, and how to read them, for streaming. Nothing is downloaded."""
    name, path = config.path or "", _path(config)
    if _is_hub(path, name):
        if files := streamable_files(config, str(path), split):
            return files
    elif not _is_saved(path):
        _require_local(config)
        require_split(name, split, ["train"])
        return [str(file.absolute()) for file in _data_files(path, name, config.kind)], NO_CARD
    raise UserError(f"{name} cannot be streamed: that needs {', '.join(FORMATS)} files. Add dataset.streaming=false.")


def _path(config: DatasetConfig) -> Path:
    name = config.path or ""
    return _SAMPLES / f"{name.removeprefix(BUNDLED)}.jsonl" if name.startswith(BUNDLED) else Path(name).expanduser()


def _is_hub(path: Path, name: str) -> bool:
    is_file = file_format(name) or name.endswith(TOKEN_SUFFIXES)
    return _has_card(path) or (not path.exists() and _HUB_ID.fullmatch(name) is not None and not is_file)


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def _require_local(config: DatasetConfig) -> None:
    for key in ("config_name", "revision"):
        if getattr(config, key) is not None:
            raise UserError(f"dataset.{key} is for hub data sets, and {config.path} is local. Add dataset.{key}=null.")


def _has_card(path: Path) -> bool:
    """A folder whose README has a `configs:` header is a copy of a hub data set."""
    card = path / "README.md"
    return card.is_file() and re.match(rb"---\s.*?^configs:", card.read_bytes(), re.S | re.M) is not None


def _data_files(path: Path, name: str, kind: DatasetKind) -> list[Path]:
    formats = (*FORMATS, *PLAIN_TEXT) if kind is DatasetKind.text else FORMATS
    if path.is_file():
        if path.suffix in TOKEN_SUFFIXES:
            raise UserError(f"{name} is a file of tokens. Add dataset=indexed.")
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    found = sorted(file for file in map(Path, glob.glob(pattern, recursive=True)) if not file.is_dir())
    if not found and not path.is_dir():
        raise UserError(f"dataset.path: there is no file {name}.")
    paths = [file for file in found if file_format(file.name) in formats]
    if not paths:
        raise UserError(f"dataset.path: {name} holds no data file ({', '.join(formats)}).")
    unknown = (file.name for file in found if file_format(file.name) not in formats)
    if others := [name for name in unknown if not _IMAGE_NAME.search(name)]:  # records may name the images
        warn(f"{name}: {len(others)} file(s) of other types are not read, such as {others[0]}.")
    held_out = [file for file in paths if _HELD_OUT_NAME.search(file.name.lower())]
    if 0 < len(held_out) < len(paths):
        warn(
            f"All files of {name} are trained on, including {held_out[0].name}. To hold it out, use dataset.eval_path."
        )
    return paths


def _from_disk(path: Path, name: str, split: str) -> Source:
    import datasets

    try:
        saved = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Could not read {name}: {first_line(error)}") from None
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    require_split(name, split, list(splits))
    return Table(splits[split], [name])


def _from_hub(config: DatasetConfig, name: str, split: str) -> Source:
    found = load_split(config, name, split)
    if isinstance(found, Downloaded):
        return Files([*map(Path, found.paths)], found.urls, config.delimiter, found.card)
    return Table(found, [f"{name}/{split}"])
