"""A token store holds one split's samples as memory-mapped arrays, which ranks and jobs share."""

import bisect
import functools
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from app.data.images.files import Stamp
from app.data.images.image import PlacedImage
from app.data.issues import IssueCounts
from app.data.sample import Sample
from app.data.sources.token_files import TokenFile
from app.data.store.chunk import ARRAYS, Chunk, images_from
from app.data.tokenize.documents import Ids, plain_sample
from app.files import published_folder, remove
from app.messages import UserError, say, warn

STORE_VERSION = 1
# These arrays are what training sees. Checkpoints hold their digest, so their contents and order must not change.
_TRAINED = ("tokens", "mask", "lengths", "sample_counts", "split_indices")
_WEIGHTS, _FIELDS = ("has_weights", "weights"), ("fields",)  # each is in the digest only if there are any
_IMAGES = ("image_contents",)
_IMAGE_FILES = "image_files.jsonl"


class Store:
    def __init__(self, whole: Chunk, folder: Path | None = None) -> None:
        self.folder, self._whole = folder, whole
        self.arrays, self.issue_counts, self.stop_ids = whole.arrays, whole.issue_counts, sorted(whole.stop_ids)
        self.largest_id, self.digest = whole.largest_id, whole.digest
        self.is_weighted = len(whole.arrays["weights"]) > 0
        self.has_images = len(whole.arrays["images"]) > 0
        self._files = [file.map() for file in whole.mapped]
        self._file_starts = [0, *itertools.accumulate(file.count for file in whole.mapped)]

    @classmethod
    def open(cls, folder: Path) -> "Store":
        meta = json.loads((folder / "store.json").read_text(encoding="utf-8"))
        whole = Chunk(
            arrays={name: _mapped_array(folder / name, dtype, meta["sizes"][name]) for name, dtype in ARRAYS.items()},
            issue_counts=IssueCounts(**meta["issues"]),
            stop_ids=set(meta["stop_ids"]),
            mapped=[TokenFile(**file) for file in meta["mapped"]],
            largest_id=meta["largest_id"],
            digest=meta["digest"],
        )
        return cls(whole, folder)

    @classmethod
    def in_memory(cls, chunk: Chunk) -> "Store":
        """Such a store's digest covers only its images, and is empty if it has none."""
        images = chunk.arrays["image_contents"]
        digest = hashlib.sha256(images.tobytes()).hexdigest() if len(images) else ""
        return cls(replace(chunk, largest_id=int(chunk.arrays["tokens"].max()), digest=digest))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a store on disk as its folder, so that each rank maps the files itself."""
        return (Store, (self._whole,)) if self.folder is None else (Store.open, (self.folder,))

    def sample(self, index: int) -> Sample:
        arrays = self.arrays
        start, length = int(self._starts[index]), int(arrays["lengths"][index])
        if not self._files:
            run = slice(start, start + length)
            tokens, mask = np.asarray(arrays["tokens"][run]), np.asarray(arrays["mask"][run])
            return Sample(tokens, mask, (), self._weights(index), self._fields(index), self.images(index))
        if len(arrays["opening_lengths"]) and (opening := int(arrays["opening_lengths"][index])):
            first = self._read(int(arrays["opening_starts"][index]), opening)
            return plain_sample(np.concatenate([first, self._read(start, length - opening)]))
        return plain_sample(self._read(start, length))

    @functools.cached_property
    def _starts(self) -> NDArray[np.int64]:
        lengths = self.arrays["lengths"]
        return self.arrays["starts"] if self._files else np.cumsum(lengths, dtype=np.int64) - lengths

    def _weights(self, index: int) -> NDArray[np.float32] | None:
        if not (self.is_weighted and self.arrays["has_weights"][index]):
            return None
        end = self._weight_ends[index]
        return np.asarray(self.arrays["weights"][end - self.arrays["lengths"][index] : end])

    @functools.cached_property
    def _weight_ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.arrays["lengths"] * self.arrays["has_weights"], dtype=np.int64)

    def _fields(self, index: int) -> dict[str, Any]:
        if not len(self.arrays["fields"]):
            return {}
        return json.loads(self.arrays["fields"][self._field_bounds[index] : self._field_bounds[index + 1]].tobytes())

    @functools.cached_property
    def _field_bounds(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(self.arrays["field_sizes"], dtype=np.int64)])

    def images(self, index: int) -> tuple[PlacedImage, ...]:
        if not self.has_images:
            return ()
        return images_from(self.arrays["images"][self._image_bounds[index] : self._image_bounds[index + 1]].tobytes())

    @functools.cached_property
    def _image_bounds(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(self.arrays["image_sizes"], dtype=np.int64)])

    def _read(self, start: int, length: int) -> Ids:
        """Read tokens from the mapped files. `start` counts through those files as if they were concatenated."""
        file = bisect.bisect_right(self._file_starts, start) - 1
        offset = start - self._file_starts[file]
        return np.array(self._files[file][offset : offset + length], dtype=np.int32)


def _mapped_array(path: Path, dtype: str, size: int) -> NDArray[Any]:
    return np.memmap(path, dtype, "r", shape=size) if size else np.empty(0, dtype)


def open_store(cache: Path, key: str, build: Callable[[], Iterable[Chunk]]) -> Store:
    """Open the store with this key, building it if need be. One job builds it, and it appears only when complete."""
    folder = cache / f"v{STORE_VERSION}-{key}"
    if (store := _try_open(folder)) and _changed_image(folder) is None:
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
            if store := _try_open(folder):
                if (changed := _changed_image(folder)) is None:
                    return store
                say(f"The image {changed} has changed, so the data is prepared again.")
                remove(folder)
            return _publish(folder, build())
        finally:
            lock.release()
    except OSError as error:
        raise UserError(f"Cannot write the token store in {cache}: {error.strerror}. Set dataset.cache_dir.") from None


def _try_open(folder: Path) -> Store | None:
    try:
        return Store.open(folder)
    except (OSError, ValueError, KeyError):
        return None


def _changed_image(folder: Path) -> str | None:
    """Return the first file that is not as the store found it. One that was missing or broken then counts too."""
    try:
        with (folder / _IMAGE_FILES).open("rb") as lines:
            stamps = (Stamp(*json.loads(line)) for line in lines)
            return next((stamp.path for stamp in stamps if not stamp.is_current()), None)
    except (OSError, ValueError, TypeError):
        return f"list {folder / _IMAGE_FILES}"


def _publish(folder: Path, chunks: Iterable[Chunk]) -> Store:
    if folder.exists():
        warn(f"The token store {folder} is damaged. Building it again.")
        shutil.rmtree(folder)
    with published_folder(folder) as partial:
        meta = _write_arrays(partial, chunks)
        (partial / "store.json").write_text(json.dumps({"version": STORE_VERSION, **meta}), encoding="utf-8")
    return Store.open(folder)


def _write_arrays(folder: Path, chunks: Iterable[Chunk]) -> dict[str, Any]:
    """Write the chunks' arrays to the folder, and return the metadata for store.json."""
    whole, sizes = Chunk(), dict.fromkeys(ARRAYS, 0)
    digests = {name: hashlib.sha256() for name in (*_TRAINED, *_WEIGHTS, *_FIELDS, *_IMAGES)}
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in ARRAYS}
        image_files = stack.enter_context((folder / _IMAGE_FILES).open("w", encoding="utf-8"))
        for chunk in chunks:
            image_files.writelines(json.dumps(stamp) + "\n" for stamp in dict.fromkeys(chunk.image_files))
            for name, values in chunk.arrays.items():
                content = values.astype(ARRAYS[name]).tobytes()
                files[name].write(content)
                sizes[name] += len(values)
                if name in digests:
                    digests[name].update(content)
            if chunk.mapped:  # its tokens are known by their file's digest and where the samples start
                digests["tokens"].update(chunk.digest.encode() + chunk.arrays["starts"].astype("<i8").tobytes())
            own_largest = int(chunk.arrays["tokens"].max()) if "tokens" in chunk.arrays else chunk.largest_id
            whole.largest_id = max(whole.largest_id, own_largest)
            whole.issue_counts.merge(chunk.issue_counts)
            whole.stop_ids |= chunk.stop_ids
            whole.mapped += chunk.mapped
    hashed = _TRAINED + (_WEIGHTS if sizes["weights"] else ()) + (_FIELDS if sizes["fields"] else ())
    hashed += _IMAGES if sizes["images"] else ()
    return {
        "sizes": sizes,
        "issues": asdict(whole.issue_counts),
        "stop_ids": sorted(whole.stop_ids),
        "largest_id": whole.largest_id,
        "mapped": [asdict(file) for file in whole.mapped],
        "digest": hashlib.sha256(b"".join(digests[name].digest() for name in hashed)).hexdigest(),
    }
