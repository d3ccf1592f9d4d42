"""This module renders the preview as a page, on which each of the audit's findings links to its example records."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from app.config import Config
from app.config.sources import DataSources
from app.config.splits import Split
from app.data.dataset import Data
from app.data.prepare import open_rows
from app.report.audit import whole_lengths
from app.report.charts import histogram_chart
from app.report.page import render
from app.report.preview import ALL_CLEAR, LAYOUTS_TITLE, Audit, RecordView, shortened, view_record
from app.report.results import data_names, short_name
from app.report.thumbnails import thumbnails

_ORIGIN = re.compile(r"(.*?):(\d+)(?=: |\Z)", re.S)  # a bad record's origin has its error after it
_ROWS_SEARCHED = 200_000


def preview_page(
    data: Data, tokenizer: PreTrainedTokenizerBase, config: Config, records: Sequence[RecordView], audit: Audit
) -> str:
    findings = (finding for section in audit.sections for finding in section.findings)
    named = [origin for finding in findings for origins in finding.examples for origin in origins]
    places = {origin: match[0] for origin in named if (match := _ORIGIN.match(origin))}
    wanted = [place for place in dict.fromkeys(places.values()) if all(place != record.origin for record in records)]
    examples = {view.origin: view for view in _tokenized(data, tokenizer, wanted)}
    examples |= {view.origin: view for view in _raw_rows(config, {*wanted} - examples.keys())}
    anchors = {view.origin: f"record-{at}" for at, view in enumerate([*records, *examples.values()])}
    anchors |= {origin: anchors[place] for origin, place in places.items() if place in anchors}
    title = "Sample lengths"
    return render(
        "preview.html",
        title=f"Preview of {', '.join(data_names(config))}",
        subject=f"As {short_name(config.model.name_or_path)} would be trained on it.",
        audit=audit,
        all_clear=ALL_CLEAR,
        layouts_title=LAYOUTS_TITLE,
        images={title: histogram_chart(title, "Tokens", whole_lengths(data.inspected))},
        has_spans=data.inspected.span_rule is not None,
        is_scored=data.inspected.spec.is_scored,
        records=records,
        examples=[examples[place] for place in wanted if place in examples],
        anchors=anchors,
        thumbnails=thumbnails,
    )


def _tokenized(data: Data, tokenizer: PreTrainedTokenizerBase, origins: Sequence[str]) -> Iterator[RecordView]:
    for origin in origins:
        corpora, line = (data.inspected, *data.held_out.values()), int(origin.rpartition(":")[2])
        found = ((corpus, record) for corpus in corpora for record in corpus.records_where("lines", line))
        if first := next(((corpus, record) for corpus, record in found if corpus.origin(record) == origin), None):
            yield view_record(*first, tokenizer)


def _raw_rows(config: Config, origins: set[str]) -> Iterator[RecordView]:
    """Yield the source's raw rows for records that were dropped, and so are not in the token store."""
    sources = DataSources.of(config.dataset)
    for wanted in (*sources.train, *sources.held_out):
        if not origins:
            return
        source = open_rows(replace(wanted.config, split=Split.parse(wanted.config.split_or_train).name))
        names = source.names
        for file, row in itertools.islice(source.rows(), _ROWS_SEARCHED):
            if (origin := f"{names[file]}:{row.line}") in origins:
                text = row.payload if row.is_json_text else json.dumps(row.payload, ensure_ascii=False, default=str)
                yield RecordView(origin, [], shortened(str(text).strip()))
                origins.remove(origin)
                if not origins:
                    return
