"""Data sets on the Hugging Face hub, and local copies of them."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.atomic import published_file
from app.config import DatasetConfig, DatasetKind
from app.data.cache import cache_folder
from app.data.sources.files import file_format
from app.messages import UserError, first_line, warn


@dataclass(frozen=True)
class Downloaded:
    paths: list[str]
    urls: list[str]


class HubError(UserError):
    """The hub cannot be reached, or does not give this data set."""


def load_split(config: DatasetConfig, name: str, split: str) -> Downloaded | Any:
    """The files of a JSON, CSV or text set, for our own reader, or else a `datasets.Dataset`.

    `datasets` would retype and null-fill their values. It also knows offline only the sets that it has converted
    itself, so a note in our cache says where the files are.
    """
    import datasets

    key = hashlib.sha256(json.dumps([name, config.config_name, config.revision, split]).encode()).hexdigest()[:32]
    note = cache_folder(config.cache_dir) / f"hub-v1-{key}.json"
    try:
        with _on_hub(name):
            builder, files = _hub_files(config, name, split)
            if not _is_plain(builder, files, ("json", "csv", *_texts(config))):
                if not files and (earlier := _read_note(note)):  # offline, with only a conversion of it cached
                    return earlier
                builder.download_and_prepare()
                return builder.as_dataset(split)
            downloaded = Downloaded([str(path) for path in datasets.DownloadManager().download(files)], files)
    except HubError as error:
        if Path(name).exists() or (earlier := _read_note(note)) is None:
            raise
        warn(f"Using the files of {name} that were downloaded earlier. {first_line(error)}")
        return earlier
    with suppress(OSError):  # the token store reports a cache that cannot be written
        note.parent.mkdir(parents=True, exist_ok=True)
        with published_file(note) as partial:
            partial.write_text(json.dumps(vars(downloaded)), encoding="utf-8")
    return downloaded


def streamable_files(config: DatasetConfig, name: str, split: str) -> list[str]:
    """Their URLs, which name a commit. Empty if the set cannot be streamed."""
    with _on_hub(name):
        builder, files = _hub_files(config, name, split)
    return files if _is_plain(builder, files, ("json", "csv", "parquet", *_texts(config))) else []


def require_split(name: str, split: str, known: Sequence[str]) -> None:
    if split not in known:
        raise UserError(
            f"{name} has no split '{split}', only {', '.join(known)}. Change dataset.split or "
            "dataset.eval_split; for a separate evaluation file, set dataset.eval_path."
        )


def _read_note(note: Path) -> Downloaded | None:
    try:
        earlier = Downloaded(**json.loads(note.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return earlier if all(Path(path).is_file() for path in earlier.paths) else None


def _hub_files(config: DatasetConfig, name: str, split: str) -> tuple[Any, list[str]]:
    import datasets

    builder = datasets.load_dataset_builder(name, config.config_name, revision=config.revision)
    require_split(name, split, [str(known) for known in builder.config.data_files or [split]])
    return builder, [str(file) for file in (builder.config.data_files or {}).get(split, ())]


def _texts(config: DatasetConfig) -> list[str]:
    """`datasets` would make each line of a text file a document."""
    return ["text"] if config.kind is DatasetKind.text else []


def _is_plain(builder: Any, files: Sequence[str], builders: Sequence[str]) -> bool:
    """Whether the files can be read without the options of the set's card."""
    plain = getattr(builder.config, "field", None) is None and getattr(builder.config, "sep", ",") == ","
    return builder.name in builders and plain and bool(files) and all(map(file_format, files))


@contextmanager
def _on_hub(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client and the builders have no common base class
        raise HubError(
            f"{name} is not a local file, and could not be loaded as a hub data set: {first_line(error)}\n"
            "Check the name, dataset.config_name and the network, or set dataset.path to a file or folder."
        ) from None
