"""This module writes generations.jsonl as it grows, and records in generation.json how far it is complete."""

import base64
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from app.checkpoint.fingerprint import changes
from app.files import published_file
from app.generation.selection import Line
from app.generation.summary import Totals
from app.messages import UserError

GENERATIONS, STATE = "generations.jsonl", "generation.json"
_VERSION = 1
_ANOTHER = "Nothing was changed. Set another output_dir."
# JSON allows these as they are, but a terminal obeys some, and some readers end a line at others.
_ESCAPED = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass
class Progress:
    settings: dict[str, Any]
    """These settings and digests decide the answers, so a job resumes only with the same."""
    total: int
    done: int = 0
    """This many prompts, from the first on, have all of their lines in the file."""
    size: int = 0
    checksum: int = 0
    """This is the CRC-32 of the file's first `size` bytes."""
    totals: Totals = field(default_factory=Totals)


def read_progress(folder: Path, new: Progress) -> Progress:
    """Return the progress of the same job's earlier start, or else `new`. Refuse a folder with any other's files."""
    lines, state = folder / GENERATIONS, folder / STATE
    if not state.exists():
        if lines.exists():
            raise UserError(f"{lines} would be overwritten. {_ANOTHER}")
        return new
    try:
        saved = json.loads(state.read_bytes())
        if (version := saved.pop("version")) != _VERSION:
            raise UserError(f"{state} has version {version}, and this Spanloom reads version {_VERSION}. {_ANOTHER}")
        del saved["summary"]
        own = saved.pop("totals")
        lengths, passes = (Counter({int(key): n for key, n in own[name].items()}) for name in ("lengths", "passes"))
        progress = Progress(**saved, totals=Totals(Counter(own["counts"]), lengths, passes, own["reward"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{state} is not one that app.generate wrote. {_ANOTHER}") from None
    if not progress.done and not _size(lines):
        return new
    if different := changes(progress.settings, new.settings):
        raise UserError(f"{lines} is from another job. What differs: {'; '.join(different)}. {_ANOTHER}")
    if _size(lines) < progress.size or _checksum(lines, progress.size) != progress.checksum:
        raise UserError(f"{lines} has been changed or removed since it was written, so it cannot go on. {_ANOTHER}")
    return progress


class Journal:
    def __init__(self, folder: Path, file: BinaryIO, progress: Progress) -> None:
        self.progress = progress
        self._folder = folder
        self._file = file
        self._waiting: dict[int, tuple[Sequence[Line], Totals]] = {}

    @classmethod
    @contextmanager
    def open(cls, folder: Path, new: Progress) -> Iterator["Journal"]:
        """The lock waits for a rank that has outlived its launcher by a moment."""
        with FileLock(folder / ".generations.lock"):
            progress = read_progress(folder, new)
            _save(folder, progress)
            with (folder / GENERATIONS).open("ab") as file:
                file.truncate(progress.size)  # a kill may have left lines that the state does not count
                yield cls(folder, file, progress)

    def add(self, results: Mapping[int, tuple[Sequence[Line], Totals]]) -> None:
        """Take results by their prompts' numbers, and write those that follow the file's last without a gap."""
        self._waiting.update(results)
        progress = self.progress
        if progress.done not in self._waiting:
            return
        while result := self._waiting.pop(progress.done, None):
            content = b"".join(map(_encoded, result[0]))
            self._file.write(content)
            progress.totals.add(result[1])
            checksum = zlib.crc32(content, progress.checksum)
            progress = replace(progress, done=progress.done + 1, size=progress.size + len(content), checksum=checksum)
        self._file.flush()
        os.fsync(self._file.fileno())
        _save(self._folder, progress)
        self.progress = progress


def _save(folder: Path, progress: Progress) -> None:
    state = {
        "version": _VERSION,
        "summary": progress.totals.summary(),
        **vars(progress),
        "totals": vars(progress.totals),
    }
    with published_file(folder / STATE) as partial:
        partial.write_text(json.dumps(state, indent=1), encoding="utf-8")


def _encoded(line: Line) -> bytes:
    text = json.dumps(line, ensure_ascii=False, default=_as_json)
    return _ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


def _as_json(value: Any) -> Any:
    """Convert what a table or a transform may hold, and JSON cannot."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _checksum(path: Path, size: int) -> int:
    checksum = 0
    if size:
        with path.open("rb") as file:
            while block := file.read(min(size - file.tell(), 2**20)):
                checksum = zlib.crc32(block, checksum)
    return checksum
