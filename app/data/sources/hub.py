"""This module loads data sets from the Hugging Face hub, and from local copies of them."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from app.config import DatasetConfig, DatasetKind
from app.config.sources import cache_folder
from app.data.sources.card import NO_CARD, CardOptions, card_options
from app.data.sources.files import FORMATS, file_format
from app.files import published_file
from app.messages import UserError, first_line, warn


@dataclass(frozen=True)
class Downloaded:
    paths: list[str]
    urls: list[str]
    """A file that was unpacked has the URL that it would have had uncompressed, since its suffix gives the format."""
    card: CardOptions = NO_CARD


class HubError(UserError):
    """The hub cannot be reached, or does not give this data set."""


def load_split(config: DatasetConfig, name: str, split: str) -> Downloaded | Any:
    """Return the files of a JSON, CSV or text set, for our own reader, or else a `datasets.Dataset`.

    `datasets` would retype and null-fill their values. It also knows offline only the sets that it has converted
    itself, so a note in our cache says where the files are.
    """

    key = hashlib.sha256(json.dumps([name, config.config_name, config.revision, split]).encode()).hexdigest()[:32]
    note = cache_folder(config.cache_dir) / f"hub-v1-{key}.json"
    try:
        with _on_hub(name):
            builder, files = _hub_files(config, name, split)
            if not files or builder.name not in _own_builders(config, builder):
                if not files and (earlier := _read_note(note)):  # offline, and only a conversion is cached
                    return earlier
                builder.download_and_prepare()
                return builder.as_dataset(split)
            downloaded = _download(name, files, card_options(name, builder.config))
    except HubError as error:
        if Path(name).exists() or (earlier := _read_note(note)) is None:
            raise
        warn(f"Using the files of {name} that were downloaded earlier. {first_line(error)}")
        return earlier
    with suppress(OSError):  # the token store reports a cache that cannot be written
        note.parent.mkdir(parents=True, exist_ok=True)
        with published_file(note) as partial:
            partial.write_text(json.dumps(asdict(downloaded)), encoding="utf-8")
    return downloaded


def _download(name: str, urls: list[str], card: CardOptions) -> Downloaded:
    """Download the files, and unpack those that are compressed in another way than gzip."""
    import datasets

    # What is unpacked is cached by its path, and the file at a local path may have changed.
    manager = datasets.DownloadManager(download_config=datasets.DownloadConfig(force_extract=Path(name).exists()))
    paths = {}
    for url, path in zip(urls, manager.download(urls), strict=True):
        if file_format(url):
            paths[url] = str(path)
        elif (unpacked := Path(manager.extract(path))).is_dir():
            inside = [Path(file) for file in manager.iter_files(str(unpacked))]
            paths |= {f"{url}/{file.relative_to(unpacked)}": str(file) for file in inside}
        else:
            paths[url if unpacked == Path(path) else url.rpartition(".")[0]] = str(unpacked)
    known = {url: path for url, path in paths.items() if file_format(url) in FORMATS}
    if known and (others := [url for url in paths if url not in known]):
        warn(f"{name}: {len(others)} file(s) of other types are not read, such as {others[0]}.")
        paths = known
    return Downloaded(list(paths.values()), list(paths), card)


def streamable_files(config: DatasetConfig, name: str, split: str) -> tuple[list[str], CardOptions] | None:
    """Return the URLs of a split's files, pinned to a commit, and how to read them. None means it cannot stream."""
    with _on_hub(name):
        builder, files = _hub_files(config, name, split)
    if (
        not files
        or builder.name not in (*_own_builders(config, builder), "parquet")
        or not all(map(file_format, files))
    ):
        return None
    return files, card_options(name, builder.config)


def require_split(name: str, split: str, known: Sequence[str]) -> None:
    if split not in known:
        raise UserError(
            f"{name} has no split '{split}', only {', '.join(known)}. Change dataset.split or "
            "dataset.eval_split; for a separate evaluation file, set dataset.eval_path."
        )


def _read_note(note: Path) -> Downloaded | None:
    try:
        saved = json.loads(note.read_bytes())
        earlier = Downloaded(**saved | {"card": CardOptions(**saved.get("card", {}))})
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    return earlier if all(Path(path).is_file() for path in earlier.paths) else None


def _hub_files(config: DatasetConfig, name: str, split: str) -> tuple[Any, list[str]]:
    import datasets

    builder = datasets.load_dataset_builder(name, config.config_name, revision=config.revision)
    require_split(name, split, [str(known) for known in builder.config.data_files or [split]])
    return builder, [str(file) for file in (builder.config.data_files or {}).get(split, ())]


def _own_builders(config: DatasetConfig, builder: Any) -> tuple[str, ...]:
    """Name the builders whose files Spanloom reads itself. `datasets` would make each line of a text a document."""
    is_whole_text = config.kind is DatasetKind.text and getattr(builder.config, "sample_by", None) != "paragraph"
    return ("json", "csv", "text") if is_whole_text else ("json", "csv")


@contextmanager
def _on_hub(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client and the builders have no common base class
        if Path(name).exists():
            raise HubError(
                f"{name} could not be loaded as its README.md describes it: {first_line(error):.300}"
            ) from None
        raise HubError(
            f"{name} is not a local file, and could not be loaded as a hub data set: {first_line(error)}\n"
            "Check the name, dataset.config_name and the network, or set dataset.path to a file or folder."
        ) from None
