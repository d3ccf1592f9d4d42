"""What the preview shows, for the terminal (view.py) and the page (preview_page.py) alike."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import Config, Layout, Objective
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.sample import Sample
from app.data.stream import Stream
from app.messages import UserError
from app.report.audit import COMPARED_RECORDS, PADDING_STEPS, Answers, Repeats, layout_use, record_digests, repeats

ALL_CLEAR = "Nothing was dropped or changed, and no record repeats or contradicts another."
LAYOUTS_TITLE = f"Layouts, over the first {PADDING_STEPS} steps at most"
_RUN_CHARACTERS = 1200


@dataclass(frozen=True)
class SampleView:
    title: str
    runs: list[tuple[str, str]]
    """The kind and the text of each run of tokens: masked, TRAIN, STOP or bidirectional."""


@dataclass(frozen=True)
class RecordView:
    origin: str
    samples: list[SampleView]
    row: str = ""
    """For one that has no samples, what its source has."""


@dataclass(frozen=True)
class Finding:
    text: str
    examples: list[tuple[str, ...]]
    """Origins, alone or two that stand in the `relation`."""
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
    """Unless it is to be `whole`, the middle of a long run is left out."""
    indices, samples = corpus.samples_of(record), []
    for number, index in enumerate(indices, start=1):
        title = f"sample {number} of {len(indices)}" if len(indices) > 1 else "one sample"
        title = ("chosen", "rejected")[number - 1] if corpus.paired else title
        sample = corpus.sample(index)
        title += f", {len(sample):,} tokens, {corpus.count_supervised([index]):,} supervised"
        if sample.weights is not None:
            title += f", weighted {', then '.join(f'{w:g}' for w, _ in itertools.groupby(sample.supervised_weights))}"
        runs = _runs(sample, tokenizer, corpus.stop_ids)
        samples.append(SampleView(title, [(kind, text if whole else shortened(text)) for kind, text in runs]))
    return RecordView(corpus.origin(record), samples)


def chosen_records(data: Data, config: Config) -> list[tuple[Corpus, int]]:
    """The first few or, for `preview.record`, all that come from that row of any source."""
    if (wanted := config.preview.record) is None:
        return [
            (data.inspected, record) for record in data.inspected.epoch_records(1)[: config.preview.samples].tolist()
        ]
    corpora = (data.inspected, *data.held_out.values())
    if not (
        found := [(corpus, record) for corpus in corpora for record in corpus.records_where("source_indices", wanted)]
    ):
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


def _runs(sample: Sample, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int]) -> list[tuple[str, str]]:
    ends_run = ~np.append(sample.supervised[1:], False)
    trained = np.where(np.isin(sample.input_ids, list(stop_ids)) & ends_run, "STOP", "TRAIN")
    kinds = np.where(sample.supervised, trained, np.where(sample.span_ends, "bidirectional", "masked")).tolist()
    runs = itertools.groupby(zip(kinds, sample.input_ids.tolist(), strict=True), key=lambda pair: pair[0])
    texts = (
        (kind, tokenizer.decode([token for _, token in run], clean_up_tokenization_spaces=False)) for kind, run in runs
    )
    return [(kind, text.replace("\n", "↵\n")) for kind, text in texts]


def audit(data: Data, config: Config) -> Audit:
    corpus, summary = data.inspected, _size(data.inspected)
    if isinstance(data.train, Stream):
        summary = f"The data is streamed, and this covers only its first {summary}"
    if config.objective.name is Objective.semi_causal:
        summary += f" Spans mask up to {config.objective.span_share:.0%} of those, and are drawn again in each epoch."
    if len(corpus) > COMPARED_RECORDS:
        summary += f" Only the first {COMPARED_RECORDS:,} records are compared with others."
    digests, answers = record_digests(corpus), Answers(corpus)
    findings = _issues(corpus) + _repeats(repeats(corpus, digests, corpus, digests), "repeat an earlier one", "=")
    if not corpus.paired:  # several pairs for one prompt are usual
        findings += _repeats(answers.conflicts(), "give another answer to an earlier one's prompt", "and")
    sections = [Section("Training", summary, findings)]
    for name, held in data.held_out.items():
        findings = _issues(held) + _repeats(
            repeats(held, record_digests(held), corpus, digests), "are trained on too", "="
        )
        findings += _repeats(answers.contradicted(held), "have a prompt that is trained with another answer", "and")
        sections.append(Section(f"Evaluation {name}".strip(), _size(held), findings))
    return Audit(sections, {layout.value: _layout(corpus, config, layout) for layout in Layout})


def _size(corpus: Corpus) -> str:
    tokens, supervised = int(corpus.lengths.sum()), int(corpus.supervised.sum())
    return (
        f"{len(corpus):,} records in {len(corpus.lengths):,} samples. "
        f"{supervised:,} of {tokens:,} tokens ({supervised / tokens:.1%}) are supervised."
    )


def _layout(corpus: Corpus, config: Config, layout: Layout) -> str:
    summary = f"a {'pair' if corpus.paired else 'sample'} is longer than collator.max_tokens"
    if use := layout_use(corpus, config, layout):
        summary = f"{use.padding:.1%} padding, {use.shared:.1%} of tokens saved by sharing"
        if layout is Layout.thd and config.collator.max_tokens is None:
            summary += f", if {use.budget:,} tokens fit in memory"
    return f"{summary} (selected)" if layout is config.collator.layout else summary


def _issues(corpus: Corpus) -> list[Finding]:
    warnings = (warning for part in corpus.parts for warning in part.store.issue_counts.warnings().items())
    return [Finding(text, [(origin,) for origin in origins]) for text, origins in warnings]


def _repeats(found: Repeats, claim: str, relation: str) -> list[Finding]:
    return [Finding(f"{found.count:,} records {claim}", list(found.examples), relation)] if found.count else []
