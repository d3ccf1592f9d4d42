"""The preview's samples and audit, for a terminal or a page. Data is only ever `Text`, never markup."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np
from rich.console import RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from app.arithmetic import ceil_div
from app.config import Config, Layout, Objective
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.sample import Sample
from app.data.stream import Stream
from app.messages import printable
from app.report.audit import (
    COMPARED_RECORDS,
    PADDING_STEPS,
    Answers,
    Repeats,
    histogram,
    layout_use,
    record_digests,
    repeats,
)

_STYLES = {"masked": "dim", "TRAIN": "green", "STOP": "bold magenta", "bidirectional": "cyan"}
_RUN_CHARACTERS = 1200
_BAR_WIDTH = 40


def preview(data: Data, tokenizer: PreTrainedTokenizerBase, config: Config) -> Iterator[RenderableType]:
    corpus = data.inspected
    for record in corpus.epoch_records(1)[: config.preview.samples].tolist():
        indices = corpus.samples_of(record)
        for number, index in enumerate(indices, start=1):
            title = f"sample {number} of {len(indices)}" if len(indices) > 1 else "one sample"
            title = ("chosen", "rejected")[number - 1] if corpus.paired else title
            sizes = f"{corpus.lengths[index]:,} tokens, {corpus.count_supervised([index]):,} supervised"
            yield Rule()
            yield _text(f"{corpus.origin(record)}: {title}, {sizes}", "bold")
            yield _sample(corpus.sample(index), tokenizer, corpus.stop_ids)
    yield from _audit(data, config)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _grid() -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column(overflow="fold")
    return grid


def _sample(sample: Sample, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int]) -> Table:
    """A line for each run of tokens. Its label is in a column of its own, which no data can reach."""
    ends_run = ~np.append(sample.supervised[1:], False)
    stops = np.isin(sample.input_ids, list(stop_ids)) & ends_run
    kinds = np.where(
        sample.supervised, np.where(stops, "STOP", "TRAIN"), np.where(sample.span_ends, "bidirectional", "masked")
    ).tolist()
    grid = _grid()
    for kind, run in itertools.groupby(zip(kinds, sample.input_ids.tolist(), strict=True), key=lambda pair: pair[0]):
        text = tokenizer.decode([token for _, token in run], clean_up_tokenization_spaces=False)
        if (extra := len(text) - _RUN_CHARACTERS) > 100:
            half = _RUN_CHARACTERS // 2
            text = f"{text[:half]} [… {extra:,} characters …] {text[-half:]}"
        grid.add_row(Text(kind, _STYLES[kind]), _text(text.replace("\n", "↵\n").removesuffix("\n"), _STYLES[kind]))
    return grid


def _audit(data: Data, config: Config) -> Iterator[RenderableType]:
    corpus = data.inspected
    if isinstance(data.train, Stream):
        yield Rule()
        yield Text(f"The data is streamed. The statistics below cover its first {len(corpus):,} records.", "bold")
    yield Rule("Sample lengths in tokens")
    bins, grid = histogram(corpus), _grid()
    tallest = max(count for *_, count in bins)
    for low, high, count in bins:
        bar = Text("█" * ceil_div(count * _BAR_WIDTH, tallest), "cyan")
        grid.add_row(f"{low:,} to {high:,}", Text.assemble(bar, f" {count:,}"))
    yield grid

    yield Rule("Audit")
    grid, digests = _grid(), record_digests(corpus)
    tokens, supervised = int(corpus.lengths.sum()), int(corpus.supervised.sum())
    grid.add_row("Training", f"{len(corpus):,} records in {len(corpus.lengths):,} samples")
    grid.add_row("Supervised", f"{supervised:,} of {tokens:,} tokens ({supervised / tokens:.1%})")
    if config.objective.name is Objective.semi_causal:
        grid.add_row(
            "Spans", f"mask up to {config.objective.span_share:.0%} of those, and are drawn again in each epoch"
        )
    if len(corpus) > COMPARED_RECORDS:
        grid.add_row("Compared below", f"the first {COMPARED_RECORDS:,} records")
    grid.add_row("Dropped or changed", _issues(corpus))
    grid.add_row("Duplicates", _repeats(repeats(corpus, digests, corpus, digests), "repeat an earlier one"))
    answers = Answers(corpus)
    if not corpus.paired:  # several pairs for one prompt are usual
        grid.add_row(
            "Conflicts", _repeats(answers.conflicts(), "give another answer to an earlier one's prompt", "and")
        )
    for name, held in data.held_out.items():
        grid.add_row(_text(f"Evaluation {name}".strip()), f"{len(held):,} records")
        grid.add_row("Dropped or changed", _issues(held))
        grid.add_row("Overlap", _repeats(repeats(held, record_digests(held), corpus, digests), "are trained on too"))
        claim = "have a prompt that is trained with another answer"
        grid.add_row("Conflicts", _repeats(answers.contradicted(held), claim, "and"))
    yield grid

    yield Rule(f"Layouts, over the first {PADDING_STEPS} steps at most")
    grid = _grid()
    for layout in Layout:
        summary = f"a {'pair' if corpus.paired else 'sample'} is longer than collator.max_tokens"
        if use := layout_use(corpus, config, layout):
            summary = f"{use.padding:.1%} padding, {use.shared:.1%} of tokens saved by sharing"
            if layout is Layout.thd and config.collator.max_tokens is None:
                summary += f", if {use.budget:,} tokens fit in memory"
        grid.add_row(layout, f"{summary} (selected)" if layout is config.collator.layout else summary)
    yield grid


def _issues(corpus: Corpus) -> Text:
    lines = [line for part in corpus.parts for line in part.store.issue_counts.lines()]
    return _text("\n".join(lines), "yellow") if lines else Text("nothing")


def _repeats(found: Repeats, claim: str, relation: str = "=") -> Text:
    if not found.count:
        return Text("none")
    examples = "".join(f"\n{origin} {relation} {twin}" for origin, twin in found.examples)
    return _text(f"{found.count:,} records {claim}{examples}", "yellow")
