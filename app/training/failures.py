"""What a rank's exception means to the user."""

import errno
import os
import re
import traceback

import torch

from app.messages import UserError, first_line

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAKE_ROOM = "Make room, and run the same command again"
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|[Tt]imed out|Socket closed")


def disk_error(error: BaseException | None) -> str | None:
    """Says so if a lack of room lies behind an error. torch and safetensors raise their own in its place."""
    while error is not None:
        if "unexpected pos" in str(error):  # all that is left of `torch.save`'s failure once another rank has it
            return f"a write was cut short, as on a full disk. {_MAKE_ROOM}"
        for code in _FULL:
            if os.strerror(code) in str(error):
                return f"{os.strerror(code)}. {_MAKE_ROOM}"
        error = error.__cause__ or error.__context__
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def describe_failure(error: Exception) -> str:
    rank = os.environ.get("RANK", "0")
    if isinstance(error, UserError):
        return str(error)
    if is_out_of_memory(error):
        return (
            f"Rank {rank} ran out of memory: {first_line(error)}\nLower collator.max_tokens or "
            "dataset.max_length, raise parallel.cp, or add train.activation_checkpointing=true or "
            "parallel.shard=true."
        )
    if full := disk_error(error):
        return f"Could not write to output_dir: {full}."
    if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
        return (
            f"Rank {rank} lost another rank, which has ended or was silent for parallel.timeout seconds. That "
            "rank's machine may show why. The same command resumes from the newest checkpoint."
        )
    return f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}"
