"""This module looks after checkpoints/: it verifies and prunes checkpoints, and explains the disk's errors."""

import errno
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed.checkpoint as dcp

from app.checkpoint.manifest import MANIFEST, RUN_MANIFEST, Checkpoint, Damaged, Files, read_manifest
from app.checkpoint.outputs import Outputs
from app.files import file_digests, remove, set_aside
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


def set_aside_damaged(folder: Path) -> None:
    set_aside(folder, folder.name + "{}.damaged")


def latest_manifest(outputs: Outputs) -> Checkpoint | None:
    """Return the run's own manifest, or else that of its newest checkpoint. No other file is verified."""
    checkpoints = [(folder, MANIFEST) for folder in newest_first(outputs.checkpoints)]
    for folder, name in [(outputs.folder, RUN_MANIFEST), *checkpoints]:
        with suppress(Damaged, OSError):
            return read_manifest(folder, quiet=True, name=name)
    return None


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


def prune(root: Path, keep: int, protected: Collection[Path]) -> None:
    for folder in newest_first(root)[keep:]:
        if folder not in protected:
            remove(folder)


_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAKE_ROOM = "Make room, and run the same command again"


def disk_error(error: BaseException | None) -> str | None:
    """Return an explanation if a full disk lies behind an error. torch and safetensors hide it in their own errors."""
    while error is not None:
        if "unexpected pos" in str(error):  # all that is left of `torch.save`'s failure once another rank has it
            return f"a write was cut short, as on a full disk. {_MAKE_ROOM}"
        for code in _FULL:
            if os.strerror(code) in str(error):
                return f"{os.strerror(code)}. {_MAKE_ROOM}"
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Report a failed save or load in one message. torch raises a BaseException with all ranks' tracebacks."""
    try:
        yield
    except (dcp.CheckpointException, OSError) as error:
        causes = [cause for cause, _ in error.failures.values()] if hasattr(error, "failures") else [error]
        reason = next(filter(None, map(disk_error, causes)), None) or " ".join(str(causes[0]).split())
        raise UserError(f"Could not {action}: {reason}. Earlier checkpoints are unchanged.") from None
