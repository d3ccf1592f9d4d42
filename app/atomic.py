"""Files and folders that a crash leaves complete or absent, never half written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


@contextmanager
def published_folder(folder: Path) -> Iterator[Path]:
    """A folder to write in. It is renamed to `folder` once all of it is on the disk."""
    partial = partial_of(folder)
    try:
        partial.mkdir(parents=True, exist_ok=True)
        yield partial
        for path in [*partial.iterdir(), partial]:
            sync(path)
        partial.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def published_file(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """A file to write, likewise. Several processes may do so at once.

    Without `overwrite` the first one wins, and the others get FileExistsError.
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


def remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(partial_of(folder)))


def set_aside(path: Path, name: str) -> Path:
    """Rename without overwriting. `name` has `{}` where a number goes if one is needed."""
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
