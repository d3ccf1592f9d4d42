"""What a run settled at its first start, and takes from its checkpoint at a later one: a date, and hub commits."""

import re
from dataclasses import replace
from typing import Any

from app.checkpoint.fingerprint import TEMPLATE_DATE, RunFingerprint
from app.checkpoint.folder import newest_first
from app.checkpoint.manifest import Damaged, read_manifest
from app.checkpoint.outputs import Outputs
from app.config import DatasetConfig
from app.config.sources import DataSources
from app.messages import UserError

# A streamed file of the hub is known by its URL, which holds the commit that its revision resolved to.
_HUB_FILE = re.compile(r"hf://datasets/([^@\s]+)@([0-9a-f]{40})/")


def pinned(sources: DataSources, outputs: Outputs) -> DataSources:
    """What the user has set to something else holds, and the resume then names the difference."""
    old = _newest_fingerprint(outputs)
    if old is None:
        return sources
    if sources.common.template_date is None:
        sources = replace(sources, common=replace(sources.common, template_date=old.sources.get(TEMPLATE_DATE)))
    commits: dict[str, set[str]] = {}
    for match in filter(None, map(_HUB_FILE.search, old.shards)):
        commits.setdefault(match[1].lower(), set()).add(match[2])
    entries: list[dict[str, Any]] = list(old.sources.get("dataset.blend", {}).values())
    earlier = {None, old.sources.get("dataset.revision"), *(entry.get("revision") for entry in entries)}

    def at_commit(config: DatasetConfig) -> DatasetConfig:
        found = commits.get((config.path or "").lower(), set())
        return replace(config, revision=min(found)) if len(found) == 1 and config.revision in earlier else config

    return sources.each(at_commit)


def _newest_fingerprint(outputs: Outputs) -> RunFingerprint | None:
    for folder in newest_first(outputs.checkpoints):
        try:
            return read_manifest(folder, quiet=True).run.fingerprint
        except (Damaged, UserError, OSError):
            continue  # choosing the checkpoint reports it
    return None
