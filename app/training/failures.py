"""This module turns a rank's failure into a message for the user."""

import os
import re
import traceback
from pathlib import Path

import torch

from app.batching.sampler import Step
from app.checkpoint.folder import disk_error
from app.messages import UserError, first_line
from app.parallel.mesh import Mesh

_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|[Tt]imed out|Socket closed")
_RECORDS_NAMED = 32


def divergence(number: int, results: dict[str, float], step: Step, folder: Path, mesh: Mesh) -> UserError:
    """Build the error for a step whose loss or gradient is not finite. Every rank must call this."""
    origins = [step.corpus.origin(record) for record in step.records]
    records = "; ".join(origins[:_RECORDS_NAMED])
    if len(origins) > _RECORDS_NAMED:
        listing = folder / f"step-{number}-records.txt"
        records += f"; and the rest in {listing}"
        if mesh.is_main:
            listing.write_text("\n".join(origins) + "\n", encoding="utf-8", errors="backslashreplace")
    mesh.barrier()  # the first rank to fail ends the others, even in the middle of a write
    return UserError(
        f"Step {number} has loss {results['loss']} and gradient norm {results['grad_norm']}, so the run stops with no "
        f"export. Its checkpoints are unchanged. Lower optimizer.lr, or look at the step's {len(origins)} records: "
        f"{records}."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Match the message as well as the type, since torch's CPU allocator raises a plain RuntimeError."""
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
            f"Rank {rank} lost contact with another rank, which has exited or exceeded parallel.timeout. That "
            "rank's log may show why. The same command resumes from the newest checkpoint."
        )
    return f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}"
