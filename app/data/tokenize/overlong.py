"""`dataset.overlong`: what becomes of a sample past `dataset.max_length`."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from app.config import Overlong
from app.data.issues import DataIssue
from app.data.sample import Draft, Sample


class TooLong(Exception):
    """Under `overlong=error`. Not a bad record, so `skip_bad_records` does not hide it."""


def fit(draft: Draft, limit: int, rule: Overlong, control_ids: Collection[int], issues: Counter[DataIssue]) -> Sample:
    """A cut answer is never given a stop token: the model would learn to stop in mid-sentence."""
    sample = draft.sample
    if len(sample) <= limit:
        return sample
    if rule is Overlong.error:
        raise TooLong(
            f"a sample has {len(sample)} tokens, over dataset.max_length={limit}. "
            "Raise that, or add dataset.overlong=drop or truncate"
        )
    if rule in (Overlong.drop, Overlong.split):  # a conversation is not split
        issues[DataIssue.TURN_TOO_LONG] += sum(end > limit for end in draft.answer_ends)
        kept = np.arange(max((end for end in draft.answer_ends if end <= limit), default=0))
    elif rule is Overlong.truncate:
        issues[DataIssue.TRUNCATED] += 1
        kept = np.arange(limit)
    else:
        issues[DataIssue.TRUNCATED] += 1
        leading = next((at for at in range(limit - 1) if sample.input_ids[at] not in control_ids), limit - 1)
        kept = np.r_[:leading, len(sample) - (limit - leading) : len(sample)]
    supervised = sample.supervised[kept]
    supervised[:1] = False
    return Sample(sample.input_ids[kept], supervised)
