"""A held-out record has a digest of its content, by which `app.compare` finds it again in another run.

The digest does not depend on the tokenizer, the chat template, `dataset.system`, unread columns or the row's place.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from app.config import DatasetConfig
from app.config.sources import DataSources
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.formats import RecordReader
from app.data.prepare import open_rows
from app.data.record import BadRecord, Completion, Conversation, Group, Message, Pair, Record, Text
from app.data.sources.fields import Tracked
from app.data.sources.transform import RowTransform
from app.messages import warn


def content_digests(sources: DataSources, data: Data) -> dict[str, list[str]]:
    """Return the digests of each held-out set's records."""
    digests = {}
    for source in sources.held_out:
        corpus = data.held_out[source.name]
        try:
            digests[source.name] = _of_records(corpus, source.config)
        except BadRecord as error:
            warn(f"{source.config.path} reads differently a second time: {error}. app.compare will match it by tokens.")
            digests[source.name] = _of_tokens(corpus)
    return digests


def reread_rows(
    corpus: Corpus, config: DatasetConfig, records: int | None = None
) -> Iterator[tuple[int, int, Tracked]]:
    """Yield each of the first `records` records with its file's index and its fields, in the order of the source."""
    transform = RowTransform(config.transform)
    records_of_row: dict[int, list[int]] = {}
    for record in range(len(corpus))[:records]:
        records_of_row.setdefault(corpus.source_index(record), []).append(record)
    indices = sorted(records_of_row)
    rows = open_rows(config).rows(np.array(indices))  # one at a time, since a row may hold large images
    for index, (file, row) in zip(indices, rows, strict=True):
        made = transform(row.fields())
        for record in records_of_row[index]:
            part, at = corpus.locate(record)
            if (place := part.store.arrays["transform_indices"][at]) >= len(made):
                raise BadRecord(f"dataset.transform now makes fewer rows of {corpus.origin(record)}")
            yield record, file, made[place]


def _of_records(corpus: Corpus, config: DatasetConfig) -> list[str]:
    if config.concatenate:  # where a joined document is cut depends on the tokenizer
        return _of_tokens(corpus)
    read = RecordReader(replace(config, system=None), model_reads_images=corpus.has_images)
    digests = [""] * len(corpus)
    for record, _, fields in reread_rows(corpus, config):
        samples = corpus.samples_of(record)
        images = dict.fromkeys(image.ref.digest for index in samples for image in corpus.images(index))
        label = corpus.sample(samples[0]).fields.get("label")
        digests[record] = _digest([_content(read(fields)), list(images), label])
    return digests


def _of_tokens(corpus: Corpus) -> list[str]:
    samples = (map(corpus.sample, corpus.samples_of(record)) for record in range(len(corpus)))
    return [_digest([sample.input_ids.tolist() for sample in own]) for own in samples]


def _content(record: Record) -> Any:
    if isinstance(record, Group | Pair):
        return [_content(member) for member in record.members]
    if isinstance(record, Completion):
        record = Conversation((Message("user", record.prompt), Message("assistant", record.completion)))
    if isinstance(record, Conversation):
        return [record.tools, *map(_message, record.messages)]
    return record.text if isinstance(record, Text) else record.input_ids.tolist()


def _message(message: Message) -> list[Any]:
    calls = [(call.name, call.arguments) for call in message.tool_calls]
    return [message.role, message.content.strip(), message.reasoning.strip(), calls]


def _digest(content: Any) -> str:
    return hashlib.blake2b(json.dumps(content, sort_keys=True, default=str).encode(), digest_size=12).hexdigest()
