"""This module finds the file of each image that a record names. Inline and downloaded images get one in the cache."""

import base64
import functools
import hashlib
import http.client
import os
import stat
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from app.config import DatasetConfig
from app.config.sources import cache_folder
from app.data.images.decoding import MAX_BYTES, TOO_MANY_BYTES, Header, content_digest, inspect_image
from app.data.record import BadRecord, ImageSource, NeedsSetting
from app.files import published_file
from app.messages import UserError, first_line, without_secrets

DOWNLOAD_SECONDS = 30
_REMEMBERED_FILES = 4096
_LONGEST_PATH = 4096


class ImageFile(NamedTuple):
    path: str
    digest: str
    header: Header


class Stamp(NamedTuple):
    """A stamp records the state in which a file was found, so that a token store can tell when it is out of date."""

    path: str
    status: str
    """The file's size and times, which are empty if there was no file."""
    digest: str
    """The digest is empty if the file was not a usable image."""

    def is_current(self) -> bool:
        """A file that was only touched or copied is still current, but has to be read to see that."""
        if _status(self.path) == self.status:
            return True
        with suppress(BadRecord):
            return content_digest(_read(self.path)) == self.digest
        return False


def image_folders(config: DatasetConfig, names: Sequence[str]) -> list[str | None]:
    """Return the folder in which relative paths start, for each of a source's files. A file on the hub has none."""
    if config.image_dir is not None:
        if not (given := Path(config.image_dir).expanduser()).is_dir():
            raise UserError(f"dataset.image_dir: there is no folder {config.image_dir}.")
        return [str(given.absolute())] * len(names)
    paths = (Path(name).expanduser().absolute() for name in names)
    folders = (path if os.path.isdir(path) else path.parent for path in paths)
    return [str(folder) if os.path.isdir(folder) else None for folder in folders]


class ImageFinder:
    """A finder serves the records of one source, whose files are `names`."""

    def __init__(self, config: DatasetConfig, names: Sequence[str]) -> None:
        self._folders = image_folders(config, names)
        self._cache = cache_folder(config.cache_dir) / "images-v1"
        self._streaming = config.streaming
        self._stamps: dict[Stamp, None] = {}
        # Many records may ask about one image. A file's status is part of the key, so that a change is noticed.
        self._inspected = functools.lru_cache(_REMEMBERED_FILES)(lambda path, _: _inspect_file(path))

    def find(self, source: ImageSource, file: int) -> ImageFile:
        """Return the checked file of an image that a record of the source's file number `file` names."""
        try:
            if isinstance(source, bytes):
                return self._cached(source)
            scheme = source[:8].partition(":")[0].lower() if ":" in source[:8] else ""
            if scheme == "data":
                return self._cached(_from_data_url(source))
            if scheme in ("http", "https"):
                return self._downloaded(source)
            if scheme == "file":
                return self._local(urllib.request.url2pathname(urllib.parse.urlsplit(source).path), file)
            if "://" in source:
                raise BadRecord("only http, https, data and file URLs are read. Copy it to a local folder")
            return self._local(source, file)
        except BadRecord as error:
            raise BadRecord(f"{describe_image(source)}: {error}") from None

    def take_stamps(self) -> list[Stamp]:
        """Return a stamp for each file that was looked for since the last call, whether or not it could be used."""
        stamps = list(self._stamps)
        self._stamps.clear()
        return stamps

    def _local(self, name: str, file: int) -> ImageFile:
        if len(name) > _LONGEST_PATH:
            raise BadRecord("it is too long for a path, and is no data URL")
        path = os.path.expanduser(name)
        if not os.path.isabs(path):
            if (folder := self._folders[file]) is None:
                raise BadRecord("the data is not in a local folder. Set dataset.image_dir to where the path starts")
            path = os.path.join(folder, path)
        if not os.path.exists(path):
            self._stamps[Stamp(path, "", "")] = None
            path = path.replace("\\", "/")  # as Windows writes it
        if not os.path.exists(path):
            self._stamps[Stamp(path, "", "")] = None
            hint = "" if os.path.isabs(name) else ". If the path starts in another folder, set dataset.image_dir"
            raise BadRecord(f"there is no file {path:.300}{hint}")
        return self._checked(path)

    def _checked(self, path: str) -> ImageFile:
        status = _status(path)
        digest = ""
        try:
            found = self._inspected(path, status)
            digest = found.digest
            return found
        finally:
            self._stamps[Stamp(path, status, digest)] = None

    def _cached(self, content: bytes) -> ImageFile:
        digest = content_digest(content)
        if found := self._in_cache(digest):
            return found
        header = inspect_image(content)
        path = self._place(digest)
        with self._writing(path), published_file(path) as partial:
            partial.write_bytes(content)
        self._stamps[Stamp(str(path), _status(str(path)), digest)] = None
        return ImageFile(str(path), digest, header)

    def _in_cache(self, digest: str) -> ImageFile | None:
        """Return the cache's file with this digest, unless it is absent or damaged."""
        path = str(self._place(digest))
        with suppress(BadRecord):
            if self._inspected(path, _status(path)).digest == digest:
                return self._checked(path)
        return None

    def _downloaded(self, url: str) -> ImageFile:
        """A note in the cache names the URL's content. The lock keeps other workers and ranks from fetching it too."""
        note = self._place(hashlib.sha256(url.encode(errors="backslashreplace")).hexdigest()[:32]).with_suffix(".url")
        with self._writing(note), FileLock(note.with_suffix(".lock")):
            if note.exists() and (found := self._in_cache(note.read_bytes().hex())):
                return found
            found = self._cached(self._fetch(url))
            with published_file(note) as partial:
                partial.write_bytes(bytes.fromhex(found.digest))
            return found

    def _fetch(self, url: str) -> bytes:
        try:
            return _download(url)
        except (OSError, ValueError, http.client.HTTPException) as error:
            problem = f"it could not be downloaded: {without_secrets(first_line(error))}"
            is_refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code not in (408, 429)
            if self._streaming and not (is_refused or isinstance(error, ValueError | http.client.InvalidURL)):
                # Another rank may get the image, so skipping the record here could put the ranks out of step.
                raise NeedsSetting(
                    f"{describe_image(url)}: {problem}. Run again, or leave the record out with dataset.filter"
                ) from None
            raise BadRecord(problem) from None

    def _place(self, digest: str) -> Path:
        return self._cache / digest[:2] / digest

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write an image in {self._cache}: {error.strerror}. Set dataset.cache_dir."
            ) from None


def describe_image(source: ImageSource) -> str:
    if isinstance(source, bytes) or source[:5].lower() == "data:":
        return "an inline image"
    return f"the image {without_secrets(source[:2000]):.200}"


def _status(path: str) -> str:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read(path: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise BadRecord("it is not a file")
        if status.st_size > MAX_BYTES:
            raise BadRecord(TOO_MANY_BYTES)
        return Path(path).read_bytes()
    except OSError as error:
        raise BadRecord(f"it cannot be read: {error.strerror}") from None


def _inspect_file(path: str) -> ImageFile:
    content = _read(path)
    return ImageFile(path, content_digest(content), inspect_image(content))


def _from_data_url(url: str) -> bytes:
    kind, _, payload = url.partition(",")
    if not kind.lower().endswith(";base64"):
        raise BadRecord("its URL should begin like data:image/png;base64,")
    try:
        # This takes either alphabet, line breaks, and missing padding.
        return base64.urlsafe_b64decode(urllib.parse.unquote(payload) + "==")
    except ValueError:
        raise BadRecord("it is not valid base 64") from None


def _download(url: str) -> bytes:
    quoted = urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")  # as a browser does with spaces and accents
    request = urllib.request.Request(quoted, headers={"User-Agent": "spanloom"})
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    content = bytearray()
    with urllib.request.urlopen(request, timeout=DOWNLOAD_SECONDS) as response:
        if (response.length or 0) > MAX_BYTES:
            raise BadRecord(TOO_MANY_BYTES)
        while block := response.read1(2**16):
            content += block
            if len(content) > MAX_BYTES:
                raise BadRecord(TOO_MANY_BYTES)
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes more than {DOWNLOAD_SECONDS} seconds")
        if response.length:
            raise ConnectionError("the server broke off")
    return bytes(content)
