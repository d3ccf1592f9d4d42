"""A reward model or a classifier reads a whole text, and is scored at one token, which `supervised` marks."""

from dataclasses import replace

import numpy as np

from app.data.issues import DataIssue, Issues
from app.data.record import BadRecord
from app.data.sample import Draft, Sample


def whole_draft(ids: list[int]) -> Draft:
    """Return a draft that the length limit treats as one answer."""
    return Draft(Sample(np.array(ids, dtype=np.int32), np.ones(len(ids), dtype=np.bool_)), (len(ids),), frozenset())


def at_last_token(sample: Sample, pad_id: int | None, issues: Issues) -> Sample:
    """End the sample at the token that transformers scores, which is the last one that is not the pad token."""
    unpadded = np.flatnonzero(sample.input_ids != pad_id)
    if not len(unpadded):
        raise BadRecord("it has only pad tokens, so there is nothing to score")
    length = int(unpadded[-1]) + 1
    issues[DataIssue.ENDS_IN_PAD] |= length < len(sample)
    return replace(sample, input_ids=sample.input_ids[:length], supervised=np.arange(length) == length - 1)
