"""This module shows the preview in a terminal. Data is always passed to rich as `Text`, never as markup."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from app.arithmetic import ceil_div
from app.data.corpus import Corpus
from app.messages import printable
from app.report.audit import histogram
from app.report.preview import ALL_CLEAR, LAYOUTS_TITLE, Audit, RecordView
from app.report.thumbnails import caption

_STYLES = {"masked": "dim", "TRAIN": "green", "STOP": "bold magenta", "bidirectional": "cyan"}
_STYLES |= {"read": "", "SCORE": "bold magenta"}
_BAR_WIDTH = 40


def show_records(records: Sequence[RecordView]) -> Iterator[RenderableType]:
    """Yield a row for each run of tokens. Its label is in a column of its own, so that no data can pass for one."""
    for record in records:
        for sample in record.samples:
            grid = _grid()
            for ref in sample.images:
                grid.add_row("image", _text(f"{caption(ref)}: {ref.location}"))
            for kind, text in sample.runs:
                grid.add_row(Text(kind, _STYLES[kind]), _text(text.removesuffix("\n"), _STYLES[kind]))
            yield from (Rule(), _text(f"{record.origin}: {sample.title}", "bold"), grid)


def show_audit(audit: Audit, corpus: Corpus) -> Iterator[RenderableType]:
    bins, grid = histogram(corpus), _grid()
    tallest = max(count for *_, count in bins)
    for low, high, count in bins:
        bar = Text("█" * ceil_div(count * _BAR_WIDTH, tallest), "cyan")
        grid.add_row(f"{low:,} to {high:,}", Text.assemble(bar, f" {count:,}"))
    yield from (Rule("Sample lengths in tokens"), grid)

    grid = _grid()
    for section in audit.sections:
        grid.add_row(_text(section.title), section.summary)
        for finding in section.findings:
            examples = (f" {finding.relation} ".join(origins) for origins in finding.examples)
            grid.add_row("", _text("\n  ".join([finding.text, *examples]), "yellow"))
        if not section.findings:
            grid.add_row("", ALL_CLEAR)
    yield from (Rule("Audit"), grid)

    grid = _grid()
    for row in audit.layouts.items():
        grid.add_row(*row)
    yield from (Rule(LAYOUTS_TITLE), grid)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _grid() -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column(overflow="fold")
    return grid
