"""A resumed run takes from its checkpoint what its first start settled: the template's date and the hub commits."""

import re
from dataclasses import replace
from typing import Any

from app.checkpoint.earlier_start import resumes
from app.checkpoint.fingerprint import TEMPLATE_DATE
from app.checkpoint.folder import latest_manifest
from app.checkpoint.outputs import Outputs
from app.config import Config, DatasetConfig
from app.config.sources import DataSources
from app.messages import UserError

# A streamed file of the hub is known by its URL, which holds the commit that its revision resolved to.
_HUB_FILE = re.compile(r"hf://datasets/([^@\s]+)@([0-9a-f]{40})/")


def pinned(config: Config, outputs: Outputs) -> tuple[Config, DataSources]:
    """A value that the user has set wins over a pinned one, and the resume then names the difference."""
    try:
        manifest = latest_manifest(outputs) if resumes(outputs.folder) else None
    except UserError:
        manifest = None  # choosing the checkpoint reports it
    if manifest is None:
        return config, DataSources.of(config.dataset)
    old = manifest.run.fingerprint
    config = old.as_begun(config)
    sources = DataSources.of(config.dataset)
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

    return config, sources.each(at_commit)
