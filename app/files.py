"""This module writes files and folders so that a crash leaves them whole or absent, and takes checksums."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


@contextmanager
def published_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder to write in, and rename it to `folder` once all of it is on the disk.

    Whatever an interrupted attempt left in the temporary folder is deleted first.
    """
    partial = partial_of(folder)
    try:
        _clear(partial)
        partial.mkdir(parents=True, exist_ok=True)
        yield partial
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        partial.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def published_file(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, and move it to `path` once it is on the disk.

    Several processes may do so at once. Without `overwrite` the first wins, and the others get FileExistsError.
    """
    partial = partial_of(path.with_name(f"{path.name}.{os.getpid()}"))
    try:
        yield partial
        sync(partial)
        if overwrite:
            partial.replace(path)
        else:
            os.link(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _clear(partial: Path) -> None:
    """Empty a folder, or delete a file or link in its place. The folder stays, since other ranks may be making it."""
    is_folder = partial.is_dir() and not partial.is_symlink()
    for path in list(partial.iterdir()) if is_folder else filter(os.path.lexists, [partial]):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove(folder: Path) -> None:
    _clear(partial_of(folder))
    shutil.rmtree(folder.rename(partial_of(folder)))


def set_aside(path: Path, name: str) -> Path:
    """Rename `path` to `name` without overwriting. If that name is taken, a number goes in place of its `{}`."""
    free, number = path.with_name(name.format("")), 1
    while free.exists():
        number += 1
        free = path.with_name(name.format(f"-{number}"))
    return path.rename(free)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_digests(paths: Sequence[Path]) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, paths))
