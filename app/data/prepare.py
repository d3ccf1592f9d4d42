"""From a dataset config to tokenized data, with a report of all that was left out."""

import hashlib
import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, DatasetKind
from app.config.sources import DataSource, resolve_sources
from app.config.splits import Split
from app.data.chat.template import load_template
from app.data.corpus import Corpus, Part
from app.data.dataset import Data
from app.data.issues import DataIssue
from app.data.row_tokenizer import RowTokenizer
from app.data.sources.locate import Source, open_source
from app.data.sources.shards import FirstRows, list_shards
from app.data.sources.token_files import TokenFiles
from app.data.store.build import build_chunks
from app.data.store.mapped import map_chunks
from app.data.store.token_store import Chunk, default_cache, open_store
from app.data.stream import Stream, StreamSource
from app.messages import UserError, say, warn
from app.objectives.bidirectional import SpanRule

# Settings that leave one split's tokens as they are, or that the key holds by their contents.
NOT_IN_KEY = ("path", "eval_path", "eval_split", "chat_template", "cache_dir", "workers", "skip_missing_shards")
# How much of a stream is read ahead of the job.
FIRST_RECORDS = 1000
_PACKAGE = Path(__file__).parent


def prepare_data(
    config: DatasetConfig,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: Collection[int] = (),
    span_rule: SpanRule | None = None,
) -> Data:
    """Gives the tokenizer the configured template, so that an export carries the one that was trained.

    `stop_ids` are the tokens, besides EOS, that the model's generation config stops on.
    """
    train, held_out = resolve_sources(config)
    if config.chat_template is not None:
        tokenizer.chat_template = load_template(config.chat_template)
    stops = sorted({*stop_ids, tokenizer.eos_token_id} - {None})
    recipe, paired = _recipe(tokenizer, stops), train[0].config.kind is DatasetKind.preference

    def part(wanted: DataSource, purpose: str) -> Part:
        settings, split = wanted.config, Split.parse(wanted.config.split)
        source: Source
        if settings.streaming:
            source = FirstRows(list_shards(settings, split.name), settings, split.first_rows())
            settings = replace(settings, split=split.name)
        else:
            source = open_source(settings, split.name)
        fingerprint = source.fingerprint()
        chosen = {name: value for name, value in asdict(settings).items() if name not in NOT_IN_KEY}
        key = _digest(json.dumps([recipe, fingerprint, list(source.names), chosen], default=str))

        def build() -> Iterator[Chunk]:
            if isinstance(source, TokenFiles) and (source.flat or settings.plain_text):
                return map_chunks(source, settings, len(tokenizer), tokenizer.eos_token_id)
            return build_chunks(source, settings, RowTokenizer(tokenizer, settings, stops))

        store = open_store(Path(config.cache_dir or default_cache()), key, build)
        found = Part(wanted.name, store, source.names, fingerprint, wanted.weight)
        _report(found, f"{purpose} {wanted.name}".strip(), wanted.config)
        return found

    stream = None
    if config.streaming:
        stream = Stream([_lane(wanted, held_out) for wanted in train], tokenizer, stops, span_rule)
        corpus = next(stream.buffers(min(config.shuffle_buffer, FIRST_RECORDS), seed=None)).corpus
    else:
        corpus = Corpus([part(wanted, "Training") for wanted in train], paired, span_rule)
    if stream is None and train[0].weight is not None:
        shares = ", ".join(f"{share:,} from {w.name}" for w, share in zip(train, corpus.shares(), strict=True))
        say(f"An epoch takes {shares}.")
    held = {wanted.name: Corpus([part(wanted, "Evaluation")], paired, span_rule) for wanted in held_out}
    _warn_of_overlap(corpus, held)
    # Any token does for padding, which is known from lengths. The tokenizer's own may have no embedding.
    known = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    largest = max(part.store.largest_id for part in corpus.parts)
    return Data(corpus, held, next((token for token in known if token is not None and token <= largest), 0), stream)


def _lane(wanted: DataSource, held_out: Sequence[DataSource]) -> StreamSource:
    config, split = wanted.config, Split.parse(wanted.config.split)
    shards, skipped = list_shards(config, split.name), split.skipped_rows()
    if FirstRows(shards[:1], config, skipped).count() < skipped:
        raise UserError(
            f"A stream can skip rows only in its first file, and {shards[0].location} has fewer than {skipped:,}."
        )
    for held in held_out:
        other = Split.parse(held.config.split)
        if (held.config.path, other.name) == (config.path, split.name) and (other.first_rows() or math.inf) > skipped:
            warn("Training and evaluation overlap. Use slices such as train[128:] and train[:128].")
    say(f"{f'Training {wanted.name}'.strip()}: {config.split} of {config.path}, streamed from {len(shards):,} file(s).")
    return StreamSource(wanted.name, config, shards, skipped, wanted.weight)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def software() -> str:
    """Changes with this package's code and with the libraries that tokenize."""
    code = [path.read_text(encoding="utf-8") for path in sorted(_PACKAGE.rglob("*.py"))]
    return _digest(json.dumps([code, [version(name) for name in ("transformers", "tokenizers", "jinja2")]]))


def _recipe(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> str:
    """All that turns records into tokens, the code included: a corrected mask is never stale."""
    settings = [tokenizer.chat_template, tokenizer.special_tokens_map, stop_ids]
    return _digest(tokenizer.backend_tokenizer.to_str() + json.dumps([software(), settings], default=str))


def _report(part: Part, title: str, config: DatasetConfig) -> None:
    arrays, issue_counts = part.store.arrays, part.store.issue_counts
    if not len(arrays["lengths"]):
        fix = "\nRaise dataset.max_length, or add dataset.overlong=truncate." * (
            DataIssue.TOO_LONG.name in issue_counts.counts
        )
        fix += "\nRaise dataset.max_length." * (DataIssue.PAIR_TOO_LONG.name in issue_counts.counts)
        causes = "".join(f"\n  {line}" for line in issue_counts.lines())
        raise UserError(f"Nothing is left of the split {config.split} of {config.path}:{causes}{fix}")
    tokens, supervised = (int(arrays["lengths"].sum(dtype=np.int64)), int(arrays["supervised"].sum(dtype=np.int64)))
    say(
        f"{title}: {config.split} of {config.path}, {len(arrays['places']):,} records, "
        f"{len(arrays['lengths']):,} samples, {tokens:,} tokens, {supervised:,} supervised."
    )
    for line in issue_counts.lines():
        warn(line)


def _warn_of_overlap(train: Corpus, held_out: dict[str, Corpus]) -> None:
    for name, corpus in held_out.items():
        held = corpus.parts[0]
        for part in train.parts:
            if part.fingerprint == held.fingerprint:
                both = len(np.intersect1d(part.store.arrays["places"], held.store.arrays["places"]))
                if both:
                    warn(
                        f"Training and evaluation {name + ' ' if name else ''}overlap: {both:,} of {len(corpus):,} "
                        "held-out records are trained on. Use slices such as train[128:] and train[:128]."
                    )
