"""This module turns the configured sources into tokenized data, and reports everything that was left out."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, DatasetKind
from app.config.sources import DataSource, DataSources, cache_folder
from app.config.splits import Split
from app.config.validation.dataset import NO_DATA, RAW_KINDS
from app.config.validation.keys import first_changed
from app.data.chat.date import template_date
from app.data.chat.template import load_template, template_text
from app.data.corpus import Corpus, Part
from app.data.dataset import Data
from app.data.image_search import split_has_images, stream_has_images
from app.data.images.processor import ImageProcessor
from app.data.images.reader import NoProcessor
from app.data.issues import DataIssue, IssueCounts
from app.data.named_columns import require_named_columns
from app.data.row_tokenizer import RowTokenizer
from app.data.sample import PLAIN_SAMPLES, SampleSpec
from app.data.sources.locate import Source, changed_while_read, open_source
from app.data.sources.rows import Row
from app.data.sources.shards import FirstRows, list_shards
from app.data.sources.token_files import TokenFiles
from app.data.store.build import build_chunks
from app.data.store.chunk import Chunk
from app.data.store.entries import EntryMaker
from app.data.store.key import software, store_key, tokenizer_digest
from app.data.store.mapped import map_chunks
from app.data.store.token_store import open_store
from app.data.stream import Stream, StreamSource
from app.messages import UserError, say, warn

_DISJOINT = "Use slices such as train[128:] and train[:128]."


def prepare_data(
    sources: DataSources,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: Collection[int] = (),
    spec: SampleSpec = PLAIN_SAMPLES,
    processor: ImageProcessor | None = None,
) -> Data:
    """Tokenize the sources, and set the configured chat template on the tokenizer so that an export carries it.

    `stop_ids` are the tokens, besides EOS, that the model's generation config stops on. Where the sources have nothing
    to train on, as for `app.evaluate`, the first held-out set also serves as `Data.train`.

    `processor` is the model's, if it reads images. It is loaded only if the data has some, and its chat template then
    takes the place of the tokenizer's own.
    """
    if sources.common.chat_template is not None:
        tokenizer.chat_template = load_template(sources.common.chat_template)
    stops = sorted({*stop_ids, tokenizer.eos_token_id} - {None})
    # Pairs can be previewed and prepared under any objective.
    spec = replace(spec, group_size=max(spec.group_size, 2) if sources.has_groups else 1)
    if spec.fields and any(source.config.concatenate for source in (*sources.train, *sources.held_out)):
        raise UserError(f"Joined documents cannot keep their own `{min(spec.fields)}`. Add dataset.concatenate=false.")
    evaluated = [_Opened(wanted) for wanted in sources.held_out]
    if any(source.config.path is None for source in sources.train):
        raise UserError(NO_DATA)
    streamed = [_stream_source(source, sources.held_out) for source in sources.train if sources.common.streaming]
    trained = [_Opened(wanted) for wanted in sources.train if not sources.common.streaming]
    first_rows = [(source.config, (row for _, row in source.first_rows())) for source in streamed]
    require_named_columns(first_rows + _rows(trained + evaluated))

    images = _processor_for(processor, sources, streamed, trained + evaluated)
    if isinstance(images, ImageProcessor):
        adopt_processor(images, tokenizer, keeps_template=sources.common.chat_template is not None)
    date = template_date(sources, template_text(tokenizer.chat_template))
    stores = _Stores(tokenizer, stops, spec, images, date)

    train: Corpus | Stream
    if streamed:
        dated = [replace(source, config=replace(source.config, template_date=date)) for source in streamed]
        train = Stream(dated, tokenizer, stops, spec, images)
        inspected = train.first_records
    elif trained:
        train = inspected = Corpus([stores.part(opened, "Training") for opened in trained], spec)
        if sources.train[0].weight is not None:
            shares = zip(sources.train, train.shares(), strict=True)
            say(f"An epoch takes {', '.join(f'{share:,} records from {source.name}' for source, share in shares)}.")
    held_out = {opened.wanted.name: Corpus([stores.part(opened, "Evaluation")], spec) for opened in evaluated}
    if sources.train:
        _warn_of_overlap(inspected, held_out)
    else:
        train = inspected = next(iter(held_out.values()))
    form = _prompt_form(sources, inspected) if tokenizer.chat_template else None
    return Data(
        train,
        held_out,
        _pad_id(tokenizer, inspected),
        date,
        form,
        images if isinstance(images, ImageProcessor) else None,
    )


def open_rows(config: DatasetConfig) -> Source:
    split = Split.parse(config.split_or_train)
    if config.streaming:  # only a stream's held-out rows are opened this way
        return FirstRows(list_shards(config, split.name), config, split.first_rows())
    return open_source(config, split.name)


class _Opened:
    """This is a source that will be stored."""

    def __init__(self, wanted: DataSource) -> None:
        self.wanted = wanted
        self.config = config = wanted.config
        self.source = open_rows(config)
        if config.streaming:  # the source is the slice already
            self.config = replace(config, split=Split.parse(config.split_or_train).name)

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def has_images(self) -> bool:
        if self.config.kind in RAW_KINDS and self.config._target_ is None:
            return False
        key = store_key(software(), self.fingerprint, self.source.names, self.config, PLAIN_SAMPLES)
        return split_has_images(self.source, self.config, key)


def _rows(opened: Sequence[_Opened]) -> list[tuple[DatasetConfig, Iterator[Row]]]:
    """Return the rows to search for named columns. All rows of token files have the same ones, so one is enough."""

    def rows(source: Source) -> Iterator[Row]:
        return (row for _, row in islice(source.rows(), 1 if isinstance(source, TokenFiles) else None))

    return [(own.config, rows(own.source)) for own in opened]


def _processor_for(
    processor: ImageProcessor | None, sources: DataSources, streamed: Sequence[StreamSource], stored: Sequence[_Opened]
) -> ImageProcessor | NoProcessor:
    """Return the model's processor if the data needs it, or else the reason why the run has none."""
    if processor and (any(map(stream_has_images, streamed)) or any(opened.has_images() for opened in stored)):
        return processor
    for source in (*sources.train, *sources.held_out):
        if key := first_changed(source.config, "image_dir", "image_options"):
            if processor is None:
                raise UserError(f"dataset.{key} is set, but the model reads no images. Choose an image-text model.")
            warn(f"dataset.{key} has no effect, since no image was found in the records.")
            break
    return NoProcessor.TEXT_MODEL if processor is None else NoProcessor.TEXT_DATA


def adopt_processor(processor: ImageProcessor, tokenizer: PreTrainedTokenizerBase, keeps_template: bool) -> None:
    """Check that the tokenizer suits the processor, and give it the processor's chat template."""
    known = tokenizer.get_added_vocab()
    for token, token_id in processor.media_tokens.items():
        if (token == processor.placeholder or token_id == processor.token_id) and known.get(token) != token_id:
            raise UserError(
                f"The records have images, and the tokenizer does not have the processor's {token} as the id "
                f"{token_id}. Use the model's own tokenizer."
            )
    if not keeps_template and processor.chat_template is not None:
        tokenizer.chat_template = processor.chat_template
    processor.warn_of_unsaved_options()


class _Stores:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: list[int],
        spec: SampleSpec,
        images: ImageProcessor | NoProcessor,
        date: str | None,
    ) -> None:
        self._tokenizer, self._stop_ids, self._spec = tokenizer, stop_ids, spec
        self._images = images
        self._processor = images if isinstance(images, ImageProcessor) else None
        self._date = date
        self._digest = tokenizer_digest(tokenizer, stop_ids)
        self._reported: set[str] = set()

    def part(self, opened: _Opened, purpose: str) -> Part:
        """Load one split from the token store, tokenizing it first if it is not stored yet."""
        wanted, source, fingerprint = opened.wanted, opened.source, opened.fingerprint
        config = replace(opened.config, template_date=self._date)

        def build() -> Iterator[Chunk]:
            yield from self._chunks(source, config)
            if source.fingerprint() != fingerprint:  # the store would hold other tokens than its key says
                raise changed_while_read(source.names)

        key = store_key(self._digest, fingerprint, source.names, config, self._spec, self._processor)
        store = open_store(cache_folder(config.cache_dir), key, build)
        part = Part(wanted.name, store, source.names, fingerprint, wanted.weight)
        _report(part, f"{purpose} {wanted.name}".strip(), wanted.config, self._reported)
        self._reported |= store.issue_counts.unread_names()
        return part

    def _chunks(self, source: Source, config: DatasetConfig) -> Iterator[Chunk]:
        tokenizer = self._tokenizer
        if isinstance(source, TokenFiles) and (source.flat or config.plain_text):
            if self._spec.fields:
                raise UserError(f"The objective needs `{min(self._spec.fields)}`, and {config.path} has only tokens.")
            limit = RowTokenizer(tokenizer, config, self._stop_ids).limit
            image_token = self._processor.token_id if self._processor else None
            return map_chunks(source, config, limit, len(tokenizer), tokenizer.eos_token_id, image_token)
        maker = EntryMaker(tokenizer, config, self._stop_ids, source.names, self._spec, self._images)
        return build_chunks(source, config, maker)


def _stream_source(wanted: DataSource, held_out: Sequence[DataSource]) -> StreamSource:
    config, split = wanted.config, Split.parse(wanted.config.split_or_train)
    shards, skipped = list_shards(config, split.name), split.skipped_rows()
    if FirstRows(shards[:1], config, skipped).count() < skipped:
        raise UserError(
            f"A stream can skip rows only in its first file, and {shards[0].location} has fewer than {skipped:,}."
        )
    for held in held_out:
        other = Split.parse(held.config.split_or_train)
        if (held.config.path, other.name) == (config.path, split.name) and (other.first_rows() or math.inf) > skipped:
            warn(f"Training and evaluation overlap. {_DISJOINT}")
    title = f"Training {wanted.name}".strip()
    say(f"{title}: {config.split_or_train} of {config.path}, streamed from {len(shards):,} file(s).")
    source = StreamSource(wanted.name, config, shards, skipped, wanted.weight)
    source.require_filtered_columns()
    return source


def _pad_id(tokenizer: PreTrainedTokenizerBase, corpus: Corpus) -> int:
    """Choose a pad token. Padding is known from lengths, so any token that has an embedding will do.

    The tokenizer's own pad token may have no embedding. Every id up to the largest in the data has one.
    """
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    return next((token for token in candidates if token is not None and token <= corpus.largest_id), 0)


def _prompt_form(sources: DataSources, corpus: Corpus) -> str | None:
    """Say in which form a chat model gets the data's plain prompts, since it must later be asked in the same form."""
    configs = [source.config for source in sources.train or sources.held_out]
    verb = "trained" if sources.train else "scored"
    noun = "texts" if corpus.spec.is_scored else "prompts"
    plain = sum(part.store.issue_counts.plain_prompts for part in corpus.parts)
    if not plain:
        asked = any(config.as_chat for config in configs)
        sentence = f"{noun.capitalize()} are {verb} through the chat template, so ask the model through it."
        return sentence if asked else None
    subject = noun.capitalize() if plain == len(corpus) else f"The {noun} of {plain:,} of {len(corpus):,} records"
    is_alpaca = any(config.kind is DatasetKind.alpaca and not config.as_chat for config in configs)
    form = "plain text in the wording of dataset.alpaca" if is_alpaca else "plain text"
    sentence = f"{subject} are {verb} as {form}, without the chat template, so ask the model in that form"
    if all(config.as_chat for config in configs):  # only the user's own format can overrule this setting
        return f"{sentence}."
    return f"{sentence}; for a model that will be asked through the template, add dataset.as_chat=true."


def _report(part: Part, title: str, config: DatasetConfig, reported: set[str]) -> None:
    arrays, issues = part.store.arrays, part.store.issue_counts
    if not len(arrays["lengths"]):
        lines = [f"Nothing is left of the split {config.split_or_train} of {config.path}:", *issues.explain_emptiness()]
        if DataIssue.TOO_LONG.name in issues.counts:
            lines.append("Or add dataset.overlong=truncate.")
        raise UserError("\n".join(lines))
    tokens, supervised = (int(arrays[name].sum(dtype=np.int64)) for name in ("lengths", "supervised"))
    weights = arrays["weights"]
    weight_range = f", with weights from {weights.min():g} to {weights.max():g}" if part.store.is_weighted else ""
    with_images = f", {np.count_nonzero(arrays['image_sizes']):,} with images" if part.store.has_images else ""
    say(
        f"{title}: {config.split_or_train} of {config.path}, {len(arrays['sample_counts']):,} records, "
        f"{len(arrays['lengths']):,} samples{with_images}, {tokens:,} tokens, {supervised:,} supervised{weight_range}."
    )
    for line in issues.lines(leaving_out=reported):
        warn(line)
    if note := issues.bookkeeping(leaving_out=reported):
        say(note)


def _warn_of_overlap(train: Corpus, held_out: dict[str, Corpus]) -> None:
    for name, corpus in held_out.items():
        [held] = corpus.parts
        for part in train.parts:
            if part.fingerprint != held.fingerprint:
                continue
            both = int(np.isin(held.store.arrays["source_indices"], part.store.arrays["source_indices"]).sum())
            if both:
                title = f"evaluation {name}".strip()
                overlap = f"{both:,} of {len(corpus):,} held-out records are trained on"
                warn(f"Training and {title} overlap: {overlap}. {_DISJOINT}")


def require_trainable(data: Data) -> None:
    """Refuse data that a preview may show, but that a run must not train on.

    Only a stream's first records are known yet, so the stream is also told to check the rest as it reads them.
    """
    IssueCounts.total(part.store.issue_counts for part in data.inspected_parts).require_written_calls()
    if isinstance(data.train, Stream):
        data.train.requires_written_calls = True
