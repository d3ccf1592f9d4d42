"""Self-contained pages: no script, and nothing to fetch. All that they are given is escaped."""

from pathlib import Path
from typing import Any

import jinja2

from app.atomic import published_file
from app.messages import printable, warn


def render(template: str, **values: Any) -> str:
    """`template` is a file in pages/."""
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("pages"))
    return jinja2.Environment(loader=loader, autoescape=True, finalize=_shown).get_template(template).render(**values)


def _shown(value: Any) -> Any:
    """A macro's result is markup whose own values have been through this."""
    return value if hasattr(value, "__html__") else printable(str(value))


def write_page(path: Path, template: str, **values: Any) -> None:
    """A page is not worth failing a run for."""
    try:
        with published_file(path) as partial:
            partial.write_text(render(template, **values), encoding="utf-8")
    except OSError as error:
        warn(f"Could not write {path}: {error.strerror}.")
