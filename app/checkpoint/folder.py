"""The checkpoints/ folder: which checkpoints are intact, and which are kept."""

import re
from collections.abc import Sequence
from pathlib import Path

from app.atomic import remove
from app.checkpoint.manifest import Checkpoint, Damaged, Files, read_manifest
from app.digests import file_digests
from app.messages import UserError, warn


def intact(folder: Path) -> Checkpoint | None:
    try:
        checkpoint = read_manifest(folder)
        verify(checkpoint)
    except Damaged as error:
        warn(f"The checkpoint {folder} is damaged, and is skipped: {error}.")
        return None
    except OSError as error:
        raise UserError(f"Could not read {error.filename or folder}: {error.strerror}.") from None
    return checkpoint


def verify(checkpoint: Checkpoint) -> None:
    folder, files = checkpoint.folder, checkpoint.files
    for name, (size, _) in files.items():
        if not (path := folder / name).is_file():
            raise Damaged(f"{name} is missing")
        if path.stat().st_size != size:
            raise Damaged(f"{name} has {path.stat().st_size:,} of its {size:,} bytes")
    for name, found in describe([folder / name for name in files]).items():
        if found != files[name]:
            raise Damaged(f"the contents of {name} have changed")


def describe(paths: Sequence[Path]) -> Files:
    return {path.name: (path.stat().st_size, digest) for path, digest in zip(paths, file_digests(paths), strict=True)}


def newest_first(root: Path) -> list[Path]:
    return sorted((path for path in root.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name)), reverse=True)


def prune(root: Path, keep: int, best: Path | None) -> None:
    for folder in newest_first(root)[keep:]:
        if folder != best:
            remove(folder)
