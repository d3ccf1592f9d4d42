"""This module builds the preview's content, for the terminal (view.py) and the page (preview_page.py) alike."""

import itertools
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import Config, Layout, Objective
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.images.image import ImageRef, text_with_marks
from app.data.sample import Sample
from app.data.stream import Stream
from app.messages import UserError
from app.report.audit import (
    COMPARED_RECORDS,
    PADDING_STEPS,
    Answers,
    Repeats,
    is_labelled,
    layout_use,
    record_digests,
    repeats,
)

ALL_CLEAR = "Nothing was dropped or changed, and no record repeats or contradicts another."
LAYOUTS_TITLE = f"Layouts, over the first {PADDING_STEPS} steps at most"
_RUN_CHARACTERS = 1200
_OF_ANSWERS = "give another answer to an earlier one's prompt", "have a prompt that is trained with another answer"
_OF_LABELS = "give another label to an earlier one's text", "have a text that is trained with another label"


@dataclass(frozen=True)
class SampleView:
    title: str
    runs: list[tuple[str, str]]
    """Each run of tokens has a kind (masked, TRAIN, STOP, bidirectional, read or SCORE) and its text."""
    images: tuple[ImageRef, ...] = ()


@dataclass(frozen=True)
class RecordView:
    origin: str
    samples: list[SampleView]
    row: str = ""
    """A record that has no samples shows its source's raw row instead."""


@dataclass(frozen=True)
class Finding:
    text: str
    examples: list[tuple[str, ...]]
    """Each example is the origin of one record, or those of two records that `relation` joins."""
    relation: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    summary: str
    findings: list[Finding]


@dataclass(frozen=True)
class Audit:
    sections: list[Section]
    layouts: dict[str, str]


def view_record(corpus: Corpus, record: int, tokenizer: PreTrainedTokenizerBase, whole: bool = False) -> RecordView:
    """Decode a record's samples into runs of tokens. Unless `whole` is set, the middle of a long run is left out."""
    indices, samples = corpus.samples_of(record), []
    for number, index in enumerate(indices, start=1):
        title = f"sample {number} of {len(indices)}" if len(indices) > 1 else "one sample"
        title = ("chosen", "rejected")[number - 1] if corpus.group_size == 2 else title
        sample = corpus.sample(index)
        supervised = (
            "scored at the last" if corpus.spec.is_scored else f"{corpus.count_supervised([index]):,} supervised"
        )
        title += f", {len(sample):,} tokens, {supervised}"
        if sample.weights is not None:
            title += f", weighted {', then '.join(f'{w:g}' for w, _ in itertools.groupby(sample.supervised_weights))}"
        title += "".join(f", {name} {value!r:.40}" for name, value in sample.fields.items())
        runs = _runs(sample, tokenizer, corpus)
        shown = [(kind, text if whole else shortened(text)) for kind, text in runs]
        samples.append(SampleView(title, shown, tuple(image.ref for image in sample.images)))
    return RecordView(corpus.origin(record), samples)


def chosen_records(data: Data, config: Config) -> list[tuple[Corpus, int]]:
    """Return the first few records or, with `preview.record`, all that come from that row of any source."""
    if (wanted := config.preview.record) is None:
        first = data.inspected.epoch_records(1)[: config.preview.samples]
        return [(data.inspected, record) for record in first.tolist()]
    corpora = (data.inspected, *data.held_out.values())
    found = [(corpus, record) for corpus in corpora for record in corpus.records_where("source_indices", wanted)]
    if not found:
        among = f"the stream's first {len(data.inspected):,} records" if isinstance(data.train, Stream) else "the split"
        raise UserError(
            f"preview.record={wanted} is neither in {among} nor held out. It counts the source's records from 0; this "
            "one was dropped, filtered out or past the end."
        )
    return found


def shortened(text: str) -> str:
    if (extra := len(text) - _RUN_CHARACTERS) <= 100:
        return text
    return f"{text[: _RUN_CHARACTERS // 2]} [… {extra:,} characters …] {text[-_RUN_CHARACTERS // 2 :]}"


def _runs(sample: Sample, tokenizer: PreTrainedTokenizerBase, corpus: Corpus) -> list[tuple[str, str]]:
    ends_run = ~np.append(sample.supervised[1:], False)
    trained = np.where(np.isin(sample.input_ids, corpus.stop_ids) & ends_run, "STOP", "TRAIN")
    kinds = np.where(sample.supervised, trained, np.where(sample.span_ends, "bidirectional", "masked")).tolist()
    if corpus.spec.is_scored:
        kinds = np.where(sample.supervised, "SCORE", "read").tolist()
    runs, start = [], 0
    for kind, run in itertools.groupby(kinds):
        end = start + len(list(run))
        runs.append(
            (kind, text_with_marks(tokenizer, sample.input_ids, sample.images, start, end).replace("\n", "↵\n"))
        )
        start = end
    return runs


def audit(data: Data, config: Config, of_objective: str | None = None) -> Audit:
    """`of_objective` is what the objective says about the training data."""
    corpus, summary = data.inspected, _size(data.inspected)
    if isinstance(data.train, Stream):
        summary = f"The data is streamed, and this covers only its first {summary}"
    if config.objective.name is Objective.semi_causal:
        share = config.objective.options["span_share"]
        summary += f" Spans mask up to {share:.0%} of those, and are drawn again in each epoch."
    if len(corpus) > COMPARED_RECORDS:
        summary += f" Only the first {COMPARED_RECORDS:,} records are compared with others."
    if overlong := corpus.issue_counts.overlong:
        summary += (
            f" The histogram also counts, at their whole lengths, the {sum(overlong.values()):,} sample(s) that "
            f"dataset.max_length drops or cuts. The longest has {max(map(int, overlong)):,} tokens."
        )
    summary = " ".join(filter(None, [summary, of_objective, data.prompt_form]))
    digests, answers = record_digests(corpus), Answers(corpus)
    findings = _issues(corpus) + _repeats(repeats(corpus, digests, corpus, digests), "repeat an earlier one", "=")
    conflict, contradiction = _OF_LABELS if is_labelled(corpus) else _OF_ANSWERS
    if corpus.group_size == 1:  # several pairs for one prompt are usual
        findings += _repeats(answers.conflicts(), conflict, "and")
    sections = [Section("Training", summary, findings)]
    for name, held in data.held_out.items():
        leaked = repeats(held, record_digests(held), corpus, digests)
        findings = _issues(held) + _repeats(leaked, "are trained on too", "=")
        findings += _repeats(answers.contradicted(held), contradiction, "and")
        sections.append(Section(f"Evaluation {name}".strip(), _size(held), findings))
    return Audit(sections, {layout.value: _layout(corpus, config, layout) for layout in Layout})


def _size(corpus: Corpus) -> str:
    tokens, supervised = int(corpus.lengths.sum()), int(corpus.supervised.sum())
    share = f"{supervised:,} of {tokens:,} tokens ({supervised / tokens:.1%}) are supervised."
    if corpus.spec.is_scored:
        share = f"They have {tokens:,} tokens, and each is scored at its last."
    return f"{len(corpus):,} records in {len(corpus.lengths):,} samples. {share}{_image_counts(corpus)}"


def _image_counts(corpus: Corpus) -> str:
    if not corpus.has_images:
        return ""
    digests: set[str] = set()
    tokens = []
    for index in range(len(corpus.lengths)):
        for image in corpus.images(index):
            digests.add(image.ref.digest)
            tokens.append(image.ref.tokens)
    each = f"{min(tokens):,}" + (f" to {max(tokens):,}" if min(tokens) < max(tokens) else "")
    return f" The samples hold {len(tokens):,} image(s), {len(digests):,} of them distinct, of {each} tokens each."


def _layout(corpus: Corpus, config: Config, layout: Layout) -> str:
    summary = f"a {'record' if corpus.group_size > 1 else 'sample'} is longer than collator.max_tokens"
    if use := layout_use(corpus, config, layout):
        summary = f"{use.padding:.1%} padding, {use.shared:.1%} of tokens saved by sharing"
        if layout is Layout.thd and config.collator.max_tokens is None:
            summary += f", if {use.budget:,} tokens fit in memory"
    return f"{summary} (selected)" if layout is config.collator.layout else summary


def _issues(corpus: Corpus) -> list[Finding]:
    warnings = corpus.issue_counts.warnings().items()
    return [Finding(text, [(origin,) for origin in origins]) for text, origins in warnings]


def _repeats(found: Repeats, claim: str, relation: str) -> list[Finding]:
    return [Finding(f"{found.count:,} records {claim}", list(found.examples), relation)] if found.count else []
