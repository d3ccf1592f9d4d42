"""Held-out answers with their true contexts, for metrics that generate.

The token store has only masks, which `dataset.train_on` may have thinned. So these records are read from their source
again, and each answer is rendered whole, after the prompt that the model would see at inference.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, Rendering, TrainOn
from app.data.corpus import Corpus
from app.data.issues import Issues
from app.data.prepare import open_rows
from app.data.record import Pair, Text, Tokens
from app.data.row_tokenizer import RowTokenizer
from app.data.sources.tracking import Tracked
from app.data.sources.transform import RowTransform
from app.messages import UserError


@dataclass(frozen=True)
class Exchange:
    record: int
    """Its index in its corpus."""
    fields: dict[str, Any]
    """The record as its source has it, after any `dataset.transform`."""
    prompt: list[int]
    answer: list[int]
    """Without its stop token."""


def read_exchanges(
    corpus: Corpus, config: DatasetConfig, tokenizer: PreTrainedTokenizerBase, records: int | None
) -> list[Exchange]:
    """Of the first `records` of one source. A pair counts by its chosen side."""
    whole = replace(config, rendering=Rendering.per_answer, train_on=TrainOn(history=config.train_on.history))
    tokenize, transform = RowTokenizer(tokenizer, whole, corpus.stop_ids), RowTransform(config.transform)
    arrays, places = corpus.parts[0].store.arrays, [corpus.locate(at)[1] for at in range(len(corpus))[:records]]
    indices = np.unique(arrays["source_indices"][places])
    rows = dict(zip(indices.tolist(), (row for _, row in open_rows(config).rows(indices)), strict=True))
    exchanges = []
    for record, at in enumerate(places):
        fields = transform(rows[arrays["source_indices"][at]].fields())[arrays["transform_indices"][at]]
        for prompt, answer in _answers(tokenize, fields, config):
            exchanges.append(Exchange(record, dict(fields.items()), prompt, answer))
    return exchanges


def _answers(tokenize: RowTokenizer, fields: Tracked, config: DatasetConfig) -> Iterator[tuple[list[int], list[int]]]:
    record = tokenize.read(fields)
    if isinstance(record, Text) or (isinstance(record, Tokens) and config.plain_text):
        raise UserError(
            f"evaluation.metrics needs prompts, and {config.path} is plain text. Add evaluation.metrics=[]."
        )
    for draft in tokenize.drafts(record.chosen if isinstance(record, Pair) else record, Issues()):
        ids, supervised = draft.sample.input_ids.tolist(), draft.sample.supervised
        for after, end in zip((0, *draft.answer_ends), draft.answer_ends, strict=False):
            if supervised[after:end].any() and end <= config.max_length:
                start = after + int(supervised[after:end].argmax())
                yield ids[:start], ids[start : end - (ids[end - 1] in draft.stop_ids)]
