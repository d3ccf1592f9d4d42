"""From the configured sources to tokenized data, with a report of all that was left out."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.config.sources import DataSource, DataSources
from app.config.splits import Split
from app.data.chat.template import load_template
from app.data.corpus import Corpus, Part
from app.data.dataset import Data
from app.data.issues import DataIssue
from app.data.row_tokenizer import RowTokenizer
from app.data.sample import SpanRule
from app.data.sources.locate import Source, open_source
from app.data.sources.shards import FirstRows, list_shards
from app.data.sources.token_files import TokenFiles
from app.data.store.build import build_chunks
from app.data.store.chunk import Chunk
from app.data.store.entries import EntryMaker
from app.data.store.key import store_key, tokenizer_digest
from app.data.store.mapped import map_chunks
from app.data.store.token_store import cache_folder, open_store
from app.data.stream import Stream, StreamSource
from app.messages import UserError, say, warn

_DISJOINT = "Use slices such as train[128:] and train[:128]."


def prepare_data(
    sources: DataSources,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: Collection[int] = (),
    span_rule: SpanRule | None = None,
) -> Data:
    """Gives the tokenizer the configured template, so that an export carries the one that was trained.

    `stop_ids` are the tokens, besides EOS, that the model's generation config stops on.
    """
    if sources.common.chat_template is not None:
        tokenizer.chat_template = load_template(sources.common.chat_template)
    stops = sorted({*stop_ids, tokenizer.eos_token_id} - {None})
    stores = _Stores(tokenizer, stops)

    train: Corpus | Stream
    if sources.common.streaming:
        streamed = [_stream_source(source, sources.held_out) for source in sources.train]
        train = Stream(streamed, tokenizer, stops, span_rule)
        inspected = train.first_records
    else:
        train = inspected = Corpus([stores.part(s, "Training") for s in sources.train], sources.paired, span_rule)
        if sources.train[0].weight is not None:
            shares = zip(sources.train, train.shares(), strict=True)
            say(f"An epoch takes {', '.join(f'{share:,} records from {source.name}' for source, share in shares)}.")
    held_out = {
        source.name: Corpus([stores.part(source, "Evaluation")], sources.paired, span_rule)
        for source in sources.held_out
    }
    _warn_of_overlap(inspected, held_out)
    return Data(train, held_out, _pad_id(tokenizer, inspected))


class _Stores:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._digest = tokenizer_digest(tokenizer, stop_ids)

    def part(self, wanted: DataSource, purpose: str) -> Part:
        """One split, from the token store if it is there."""
        config, split = wanted.config, Split.parse(wanted.config.split)
        source: Source
        if config.streaming:  # a stream's held-out rows
            source = FirstRows(list_shards(config, split.name), config, split.first_rows())
            config = replace(config, split=split.name)
        else:
            source = open_source(config, split.name)
        fingerprint = source.fingerprint()
        key = store_key(self._digest, fingerprint, source.names, config)
        store = open_store(cache_folder(config.cache_dir), key, lambda: self._chunks(source, config))
        part = Part(wanted.name, store, source.names, fingerprint, wanted.weight)
        _report(part, f"{purpose} {wanted.name}".strip(), wanted.config)
        return part

    def _chunks(self, source: Source, config: DatasetConfig) -> Iterator[Chunk]:
        tokenizer = self._tokenizer
        if isinstance(source, TokenFiles) and (source.flat or config.plain_text):
            limit = RowTokenizer(tokenizer, config, self._stop_ids).limit
            return map_chunks(source, config, limit, len(tokenizer), tokenizer.eos_token_id)
        return build_chunks(source, config, EntryMaker(tokenizer, config, self._stop_ids, source.names))


def _stream_source(wanted: DataSource, held_out: Sequence[DataSource]) -> StreamSource:
    config, split = wanted.config, Split.parse(wanted.config.split)
    shards, skipped = list_shards(config, split.name), split.skipped_rows()
    if FirstRows(shards[:1], config, skipped).count() < skipped:
        raise UserError(
            f"A stream can skip rows only in its first file, and {shards[0].location} has fewer than {skipped:,}."
        )
    for held in held_out:
        other = Split.parse(held.config.split)
        if (held.config.path, other.name) == (config.path, split.name) and (other.first_rows() or math.inf) > skipped:
            warn(f"Training and evaluation overlap. {_DISJOINT}")
    title = f"Training {wanted.name}".strip()
    say(f"{title}: {config.split} of {config.path}, streamed from {len(shards):,} file(s).")
    source = StreamSource(wanted.name, config, shards, skipped, wanted.weight)
    source.require_filtered_columns()
    return source


def _pad_id(tokenizer: PreTrainedTokenizerBase, corpus: Corpus) -> int:
    """Any token will do, since padding is known from lengths. It only needs an embedding.

    The tokenizer's own pad token may have none. A token up to the largest in the data does.
    """
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    return next((token for token in candidates if token is not None and token <= corpus.largest_id), 0)


def _report(part: Part, title: str, config: DatasetConfig) -> None:
    arrays, issues = part.store.arrays, part.store.issue_counts
    if not len(arrays["lengths"]):
        lines = [f"Nothing is left of the split {config.split} of {config.path}:"]
        lines += [f"  {line}" for line in issues.lines()]
        if DataIssue.TOO_LONG.name in issues.counts:
            lines.append("Raise dataset.max_length, or add dataset.overlong=truncate.")
        if DataIssue.PAIR_TOO_LONG.name in issues.counts:
            lines.append("Raise dataset.max_length.")
        raise UserError("\n".join(lines))
    tokens, supervised = (int(arrays[name].sum(dtype=np.int64)) for name in ("lengths", "supervised"))
    say(
        f"{title}: {config.split} of {config.path}, {len(arrays['sample_counts']):,} records, "
        f"{len(arrays['lengths']):,} samples, {tokens:,} tokens, {supervised:,} supervised."
    )
    for line in issues.lines():
        warn(line)


def _warn_of_overlap(train: Corpus, held_out: dict[str, Corpus]) -> None:
    for name, corpus in held_out.items():
        [held] = corpus.parts
        for part in train.parts:
            if part.fingerprint != held.fingerprint:
                continue
            both = int(np.isin(held.store.arrays["source_indices"], part.store.arrays["source_indices"]).sum())
            if both:
                title = f"evaluation {name}".strip()
                warn(
                    f"Training and {title} overlap: {both:,} of {len(corpus):,} held-out records are trained on. "
                    f"{_DISJOINT}"
                )
