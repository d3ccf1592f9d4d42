"""This module renders tables as text, and HTML pages that fetch nothing. Every value in a page is escaped."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from app.files import published_file
from app.messages import printable, warn

PAGES = Path(__file__).with_name("pages")


def aligned(table: Sequence[Sequence[str]]) -> str:
    """Return a table as lines of text, with its columns lined up."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def render(template: str, **values: Any) -> str:
    """Render `template`, which is a file in pages/."""
    loader = jinja2.FileSystemLoader(PAGES)
    return jinja2.Environment(loader=loader, autoescape=True, finalize=_shown).get_template(template).render(**values)


def _shown(value: Any) -> Any:
    """Make a value printable. A macro's markup is left alone, since its own values have been through this."""
    return value if hasattr(value, "__html__") else printable(str(value))


def write_page(path: Path, template: str, **values: Any) -> None:
    """Write a page, or only warn if it cannot be written: a page is not worth failing a run for."""
    try:
        with published_file(path) as partial:
            partial.write_text(render(template, **values), encoding="utf-8")
    except OSError as error:
        warn(f"Could not write {path}: {error.strerror}.")
