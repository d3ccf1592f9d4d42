"""The token store: one split's samples as memory-mapped arrays, which ranks and jobs share."""

import bisect
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from app.data.issues import IssueCounts
from app.data.sample import Sample
from app.data.sources.token_files import TokenFile
from app.data.tokenize.documents import plain_sample
from app.messages import UserError, say, warn

STORE_VERSION = 1

# Each array is a file of that name. Records are in the source's order.
ARRAYS = {
    "tokens": "<i4",
    "mask": "?",
    "lengths": "<i4",  # for each sample, as is the next
    "supervised": "<i4",
    "sample_counts": "<i4",  # for each record, as are the rest
    "places": "<i8",  # 0-based, in the source
    "ranks": "<i8",  # in the split, after its shuffle
    "files": "<i4",
    "lines": "<i8",
    "starts": "<i8",  # for each sample, in place of `tokens` and `mask` where the store maps files of plain tokens
}
# What training sees of a store. Checkpoints hold the digest of these, so it must stay as it is.
_TRAINED = ("tokens", "mask", "lengths", "sample_counts", "ranks")


@dataclass
class Chunk:
    """Some records' part of a store."""

    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    issue_counts: IssueCounts = field(default_factory=IssueCounts)
    stop_ids: set[int] = field(default_factory=set)
    # For tokens that stay in their own file.
    mapped: list[TokenFile] = field(default_factory=list)
    largest_id: int = 0
    digest: str = ""


class Store:
    def __init__(self, whole: Chunk, folder: Path | None = None) -> None:
        self.folder, self._whole = folder, whole
        self.arrays, self.issue_counts, self.stop_ids = whole.arrays, whole.issue_counts, sorted(whole.stop_ids)
        self.largest_id, self.digest = whole.largest_id, whole.digest
        self._files = [file.map() for file in whole.mapped]
        self._firsts = [0, *itertools.accumulate(file.count for file in whole.mapped)]

    @classmethod
    def open(cls, folder: Path) -> "Store":
        meta = json.loads((folder / "store.json").read_text(encoding="utf-8"))
        arrays: dict[str, NDArray[Any]] = {
            name: np.memmap(folder / name, dtype, "r", shape=size)
            if (size := meta["sizes"][name])
            else np.empty(0, dtype)
            for name, dtype in ARRAYS.items()
        }
        mapped = [TokenFile(**file) for file in meta["mapped"]]
        whole = Chunk(
            arrays, IssueCounts(**meta["tally"]), set(meta["stop_ids"]), mapped, meta["largest_id"], meta["digest"]
        )
        return cls(whole, folder)

    @classmethod
    def held(cls, chunk: Chunk) -> "Store":
        """In memory only."""
        return cls(replace(chunk, largest_id=int(chunk.arrays["tokens"].max())))

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            (Store, (self._whole,)) if self.folder is None else (Store.open, (self.folder,))
        )  # a rank maps the files itself

    @property
    def starts(self) -> NDArray[np.int64]:
        lengths = self.arrays["lengths"]
        return self.arrays["starts"] if self._files else np.cumsum(lengths, dtype=np.int64) - lengths

    def sample(self, start: int, length: int) -> Sample:
        if self._files:
            file = bisect.bisect_right(self._firsts, start) - 1
            return plain_sample(np.array(self._files[file][start - self._firsts[file] :][:length], dtype=np.int32))
        place = slice(start, start + length)
        return Sample(np.asarray(self.arrays["tokens"][place]), np.asarray(self.arrays["mask"][place]))


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "spanloom"


def open_store(cache: Path, key: str, build: Callable[[], Iterable[Chunk]]) -> Store:
    """The store of this key, built if need be. One job builds it, and it appears only when whole."""
    folder = cache.expanduser().absolute() / f"v{STORE_VERSION}-{key}"
    if store := _try_open(folder):
        return store
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            say("Another job is tokenizing the same data. Waiting for it.")
            lock.acquire()
        try:
            return _try_open(folder) or _publish(folder, build())
        finally:
            lock.release()
    except OSError as error:
        raise UserError(f"Cannot write the token store in {cache}: {error.strerror}. Set dataset.cache_dir.") from None


def _try_open(folder: Path) -> Store | None:
    try:
        return Store.open(folder)
    except (OSError, ValueError, KeyError):
        return None


def _publish(folder: Path, chunks: Iterable[Chunk]) -> Store:
    if folder.exists():
        warn(f"The token store {folder} is damaged, and is built again.")
        shutil.rmtree(folder)
    partial = folder.with_suffix(".partial")
    partial.mkdir(exist_ok=True)  # a killed job may have left one
    whole, sizes, largest_id = Chunk(), dict.fromkeys(ARRAYS, 0), 0
    digests = {name: hashlib.sha256() for name in _TRAINED}
    try:
        with ExitStack() as stack:
            files = {name: stack.enter_context((partial / name).open("wb")) for name in ARRAYS}
            for chunk in chunks:
                for name, values in chunk.arrays.items():
                    files[name].write(content := values.astype(ARRAYS[name]).tobytes())
                    if name in digests:
                        digests[name].update(content)
                    sizes[name] += len(values)
                    if name == "tokens":
                        largest_id = int(values.max(initial=largest_id))
                whole.issue_counts.merge(chunk.issue_counts)
                whole.stop_ids |= chunk.stop_ids
                whole.mapped += chunk.mapped
                largest_id = max(largest_id, chunk.largest_id)
                if chunk.mapped:
                    digests["tokens"].update(chunk.digest.encode() + chunk.arrays["starts"].astype("<i8").tobytes())
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        meta = {
            "sizes": sizes,
            "tally": asdict(whole.issue_counts),
            "stop_ids": sorted(whole.stop_ids),
            "largest_id": largest_id,
            "mapped": [asdict(file) for file in whole.mapped],
            "digest": hashlib.sha256(b"".join(digest.digest() for digest in digests.values())).hexdigest(),
        }
        (partial / "store.json").write_text(json.dumps({"version": STORE_VERSION, **meta}), encoding="utf-8")
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Store.open(folder)
