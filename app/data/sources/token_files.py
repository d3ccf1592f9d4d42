"""Files of token ids, either flat or Megatron's `.bin` and `.idx`, are memory-mapped and never read into memory."""

import glob
import hashlib
import json
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.config import DatasetConfig
from app.data.sources.rows import Row
from app.messages import UserError, first_line

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the type's code, sequences, documents + 1
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
TOKEN_SUFFIXES = (".bin", ".idx", ".npy")


@dataclass(frozen=True)
class TokenFile:
    path: str
    dtype: str
    offset: int
    """The first token starts at this byte."""
    count: int

    def map(self) -> NDArray[Any]:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.count) if self.count else np.empty(0, self.dtype)


@dataclass(frozen=True)
class TokenFiles:
    """Each row of this source is a document. A row's "line" is the document's number in its file."""

    files: Sequence[TokenFile]
    bounds: Sequence[NDArray[np.int64]]
    """Each file's array holds where each document starts, and then where the last one ends."""
    names: Sequence[str]
    flat: bool

    def fingerprint(self) -> str:
        """Identify the files by size and modification time. Their contents are hashed once, as the store is built."""
        stats = [Path(file.path).stat() for file in self.files]
        facts = [(*vars(f).values(), s.st_size, s.st_mtime_ns) for f, s in zip(self.files, stats, strict=True)]
        digest = hashlib.sha256(json.dumps(facts).encode())
        for bounds in self.bounds:
            digest.update(bounds.data)
        return digest.hexdigest()

    def count(self) -> int:
        return sum(len(bounds) - 1 for bounds in self.bounds)

    def rows(self, indices: NDArray[np.int64] | None = None) -> Iterator[tuple[int, Row]]:
        indices, first = np.arange(self.count()) if indices is None else indices, 0
        for index, (file, bounds) in enumerate(zip(self.files, self.bounds, strict=True)):
            tokens, (start, end) = file.map(), np.searchsorted(indices, [first, first + len(bounds) - 1])
            for at in indices[start:end] - first:
                yield index, Row(int(at) + 1, {"input_ids": np.array(tokens[bounds[at] : bounds[at + 1]])})
            first += len(bounds) - 1


def find_token_files(name: str) -> list[Path]:
    """Return the token files that a Megatron prefix, a file name, a folder or a glob stands for."""
    path = Path(name).expanduser()
    if path.is_dir():
        found = [file for file in path.rglob("*") if file.suffix in TOKEN_SUFFIXES]
    else:
        candidates = [str(path), *(f"{path}{suffix}" for suffix in TOKEN_SUFFIXES)]
        names = [name for name in candidates if Path(name).is_file()] or glob.glob(str(path), recursive=True)
        found = [Path(name) for name in names if name.endswith(TOKEN_SUFFIXES)]
    return sorted({file.with_suffix(".bin") if file.suffix == ".idx" else file for file in found})


def open_token_files(paths: Sequence[Path], config: DatasetConfig) -> TokenFiles:
    flat = config.token_type is not None or all(path.suffix == ".npy" for path in paths)
    try:
        opened = [_flat(path, config) if flat else _indexed(path) for path in paths]
    except OSError as error:
        raise UserError(f"Could not read {error.filename}: {error.strerror}.") from None
    return TokenFiles([file for file, _ in opened], [bounds for _, bounds in opened], [*map(str, paths)], flat)


def _flat(path: Path, config: DatasetConfig) -> tuple[TokenFile, NDArray[np.int64]]:
    if path.suffix == ".npy":
        try:
            saved = np.load(path, mmap_mode="r")
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is cut short, or is not an array of numbers: {first_line(error)}") from None
        if saved.ndim != 1 or saved.dtype.kind not in "iu":
            raise UserError(f"{path} should be one row of integers, and is {saved.dtype} of shape {saved.shape}.")
        file = TokenFile(str(path.absolute()), saved.dtype.str, saved.offset, len(saved))
    else:
        if path.with_suffix(".idx").exists():
            raise UserError(f"{path} has an index, which gives its type. Add dataset.token_type=null.")
        dtype, size = np.dtype(str(config.token_type)).newbyteorder("<"), path.stat().st_size
        if size % dtype.itemsize:
            raise UserError(f"{path} has {size:,} bytes, so it is cut short or dataset.token_type is not {dtype.name}.")
        file = TokenFile(str(path.absolute()), dtype.str, 0, size // dtype.itemsize)
    return file, np.append(np.arange(0, file.count, config.length_limit), file.count)


def _indexed(path: Path) -> tuple[TokenFile, NDArray[np.int64]]:
    index = path.with_suffix(".idx")
    if not index.exists():
        raise UserError(
            f"{path} has no {index.name} beside it. For a flat file, add dataset.token_type=uint16 or uint32."
        )
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise UserError(f"{index} is not a Megatron index: it does not begin with MMIDIDX.")
    _, version, code, sequences, documents = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    size, needed = index.stat().st_size, _HEADER.size + 12 * sequences + 8 * documents
    if size < needed:
        raise UserError(f"{index} is cut short: it has {size:,} of {needed:,} bytes. Copy or write it again.")
    if version != 1 or code not in _TYPES:
        raise UserError(f"{index} has version {version} and type {code}. Known are version 1 and types 1 to 8.")

    raw, dtype = np.memmap(index, np.uint8, "r"), np.dtype(_TYPES[code])
    lengths = np.frombuffer(raw, "<i4", sequences, _HEADER.size)
    offsets = np.frombuffer(raw, "<i8", sequences, _HEADER.size + 4 * sequences)
    firsts = np.frombuffer(raw, "<i8", documents, _HEADER.size + 12 * sequences)
    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    in_order = documents and firsts[0] == 0 and firsts[-1] == sequences and (np.diff(firsts) >= 0).all()
    if not in_order or lengths.min(initial=0) < 0 or not np.array_equal(offsets, starts[:-1] * dtype.itemsize):
        raise UserError(f"{index} is damaged: its lengths, offsets and documents do not agree.")
    size, needed = path.stat().st_size, int(starts[-1]) * dtype.itemsize
    if size != needed:
        problem = "is cut short" if size < needed else "is not the file that its index describes"
        raise UserError(f"{path} {problem}: it has {size:,} bytes, and {index.name} lists {needed:,}.")
    return TokenFile(str(path.absolute()), dtype.str, 0, int(starts[-1])), starts[firsts]


def write_indexed(prefix: Path, sequences: Iterable[tuple[NDArray[np.int32], bool]], vocabulary: int) -> None:
    """Write Megatron's `.bin`, and then its `.idx`. Each sequence's flag says whether it begins a document."""
    code = 8 if vocabulary < 65500 else 4  # as Megatron chooses
    dtype, (tokens, index) = np.dtype(_TYPES[code]), (Path(f"{prefix}.{suffix}") for suffix in ("bin", "idx"))
    lengths, opens = array("i"), bytearray()
    with tokens.open("xb") as file:
        for ids, begins in sequences:
            file.write(ids.astype(dtype).data)
            lengths.append(len(ids))
            opens.append(begins)
    sizes = np.array(lengths, "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * dtype.itemsize
    firsts = np.append(np.flatnonzero(opens), len(sizes)).astype("<i8")
    with index.open("xb") as file:
        file.writelines([_HEADER.pack(_MAGIC, 1, code, len(sizes), len(firsts)), sizes.data, offsets.data, firsts.data])
