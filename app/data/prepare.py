"""From the configured sources to tokenized data, with a report of all that was left out."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig
from app.config.sources import DataSource, DataSources
from app.config.splits import Split
from app.config.validation.dataset import NO_DATA
from app.data.cache import cache_folder
from app.data.chat.date import template_date
from app.data.chat.template import load_template, template_text
from app.data.corpus import Corpus, Part
from app.data.dataset import Data
from app.data.issues import DataIssue
from app.data.named_columns import require_named_columns
from app.data.row_tokenizer import RowTokenizer
from app.data.sample import SpanRule
from app.data.sources.locate import Source, changed_while_read, open_source
from app.data.sources.rows import Row
from app.data.sources.shards import FirstRows, list_shards
from app.data.sources.token_files import TokenFiles
from app.data.store.build import build_chunks
from app.data.store.chunk import Chunk
from app.data.store.entries import EntryMaker
from app.data.store.key import store_key, tokenizer_digest
from app.data.store.mapped import map_chunks
from app.data.store.token_store import open_store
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

    `stop_ids` are the tokens, besides EOS, that the model's generation config stops on. Where the sources have nothing
    to train on, as for `app.evaluate`, the first held-out set stands in that place too.
    """
    if sources.common.chat_template is not None:
        tokenizer.chat_template = load_template(sources.common.chat_template)
    stops = sorted({*stop_ids, tokenizer.eos_token_id} - {None})
    date = template_date(sources, template_text(tokenizer.chat_template))
    sources = sources.each(lambda config: replace(config, template_date=date))
    stores = _Stores(tokenizer, stops)
    evaluated = [(wanted, open_rows(wanted.config)) for wanted in sources.held_out]

    train: Corpus | Stream
    if not sources.train:
        require_named_columns(_rows(evaluated))
    elif any(source.config.path is None for source in sources.train):
        raise UserError(NO_DATA)
    elif sources.common.streaming:
        streamed = [_stream_source(source, sources.held_out) for source in sources.train]
        require_named_columns([(s.config, (row for _, row in s.first_rows())) for s in streamed] + _rows(evaluated))
        train = Stream(streamed, tokenizer, stops, span_rule)
        inspected = train.first_records
    else:
        trained = [(wanted, open_rows(wanted.config)) for wanted in sources.train]
        require_named_columns(_rows(trained + evaluated))
        train = inspected = Corpus([stores.part(*both, "Training") for both in trained], sources.paired, span_rule)
        if sources.train[0].weight is not None:
            shares = zip(sources.train, train.shares(), strict=True)
            say(f"An epoch takes {', '.join(f'{share:,} records from {source.name}' for source, share in shares)}.")
    held_out = {
        wanted.name: Corpus([stores.part(wanted, source, "Evaluation")], sources.paired, span_rule)
        for wanted, source in evaluated
    }
    if sources.train:
        _warn_of_overlap(inspected, held_out)
    else:
        train = inspected = next(iter(held_out.values()))
    return Data(train, held_out, _pad_id(tokenizer, inspected), date)


def open_rows(config: DatasetConfig) -> Source:
    split = Split.parse(config.split)
    if config.streaming:  # a stream's held-out rows
        return FirstRows(list_shards(config, split.name), config, split.first_rows())
    return open_source(config, split.name)


def _rows(opened: Sequence[tuple[DataSource, Source]]) -> list[tuple[DatasetConfig, Iterator[Row]]]:
    return [(wanted.config, (row for _, row in source.rows())) for wanted, source in opened]


class _Stores:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._digest = tokenizer_digest(tokenizer, stop_ids)
        self._named_fields: set[str] = set()

    def part(self, wanted: DataSource, source: Source, purpose: str) -> Part:
        """One split, from the token store if it is there."""
        config, fingerprint = wanted.config, source.fingerprint()
        if config.streaming:  # the source is the slice already
            config = replace(config, split=Split.parse(config.split).name)

        def build() -> Iterator[Chunk]:
            yield from self._chunks(source, config)
            if source.fingerprint() != fingerprint:  # the store would hold other tokens than its key says
                raise changed_while_read(source.names)

        key = store_key(self._digest, fingerprint, source.names, config)
        store = open_store(cache_folder(config.cache_dir), key, build)
        part = Part(wanted.name, store, source.names, fingerprint, wanted.weight)
        _report(part, f"{purpose} {wanted.name}".strip(), wanted.config, self._named_fields)
        self._named_fields |= store.issue_counts.unread_names()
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


def _report(part: Part, title: str, config: DatasetConfig, named_fields: set[str]) -> None:
    arrays, issues = part.store.arrays, part.store.issue_counts
    if not len(arrays["lengths"]):
        lines = [f"Nothing is left of the split {config.split} of {config.path}:"]
        lines += issues.explain_emptiness()
        if DataIssue.TOO_LONG.name in issues.counts:
            lines.append("Or add dataset.overlong=truncate.")
        raise UserError("\n".join(lines))
    tokens, supervised = (int(arrays[name].sum(dtype=np.int64)) for name in ("lengths", "supervised"))
    weights = (
        f", with weights from {arrays['weights'].min():g} to {arrays['weights'].max():g}"
        if part.store.is_weighted
        else ""
    )
    say(
        f"{title}: {config.split} of {config.path}, {len(arrays['sample_counts']):,} records, "
        f"{len(arrays['lengths']):,} samples, {tokens:,} tokens, {supervised:,} supervised{weights}."
    )
    for line in issues.lines(leaving_out=named_fields):
        warn(line)
    if quiet := issues.bookkeeping(leaving_out=named_fields):
        say(quiet)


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
