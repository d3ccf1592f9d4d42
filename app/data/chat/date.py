"""Fix one date for a whole run, for chat templates that write today's date."""

import hashlib
import json
from contextlib import suppress
from datetime import date

from app.config.sources import DataSources, cache_folder
from app.data.chat.template import CLOCK_CALL, with_date
from app.files import published_file
from app.messages import say, warn


def template_date(sources: DataSources, template: str) -> str | None:
    """Return the ISO date that the template is given in this run, or None if the template writes no date."""
    given = sources.common.template_date
    if not CLOCK_CALL.search(template):
        if given is not None:
            warn("dataset.template_date has no effect, since the chat template writes no date.")
        return None
    today = date.today().isoformat()
    chosen = given or (today if sources.common.streaming else _first_prepared(sources, template, today))
    if CLOCK_CALL.search(with_date(template, chosen)):
        warn(
            "The chat template computes its date format, so the date cannot be fixed, and a resume on another day may "
            "be refused. Give strftime_now a literal format, in a copy named by dataset.chat_template."
        )
    say(f"The chat template writes the date. For this run it is dataset.template_date={chosen}")
    return chosen


def _first_prepared(sources: DataSources, template: str, today: str) -> str:
    """Return the day on which this data was first tokenized here, so that its token store stays valid on later days."""
    key = hashlib.sha256(json.dumps([template, [source.config.path for source in sources.train]]).encode())
    note = cache_folder(sources.common.cache_dir) / f"date-v1-{key.hexdigest()[:32]}.txt"
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with published_file(note, overwrite=False) as partial:
            partial.write_text(today, encoding="utf-8")
    try:
        return date.fromisoformat(note.read_text(encoding="utf-8")).isoformat()
    except (OSError, ValueError):  # the token store reports a cache that cannot be written
        return today
