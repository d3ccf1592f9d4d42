"""Folders that a crash leaves whole or absent, never half there."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


def partial_of(folder: Path) -> Path:
    return folder.with_name(folder.name + PARTIAL)


@contextmanager
def published(folder: Path) -> Iterator[Path]:
    """A folder to write in. It gets the name of `folder` once all of it is on the disk."""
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


def remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(partial_of(folder)))


def set_aside(path: Path, name: str) -> Path:
    """Rename without overwriting. `name` has `{}` where a number goes if one is needed."""
    number = 1
    while (free := path.with_name(name.format(f"-{number}" * (number > 1)))).exists():
        number += 1
    return path.rename(free)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
