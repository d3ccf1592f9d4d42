"""Errors in reading and writing a run's files, in words that say what to do."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed.checkpoint as dcp

from app.messages import UserError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAKE_ROOM = "Make room, and run the same command again"


def disk_error(error: BaseException | None) -> str | None:
    """Says so if a full disk lies behind an error. torch and safetensors raise their own in its place."""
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
    """torch wraps each rank's error in a BaseException that holds the other ranks' tracebacks."""
    try:
        yield
    except (dcp.CheckpointException, OSError) as error:
        causes = [cause for cause, _ in error.failures.values()] if hasattr(error, "failures") else [error]
        reason = next(filter(None, map(disk_error, causes)), None) or " ".join(str(causes[0]).split())
        raise UserError(f"Could not {action}: {reason}. Earlier checkpoints are unchanged.") from None
