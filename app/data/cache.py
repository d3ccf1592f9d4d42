"""The folder of all that Spanloom caches."""

import os
from pathlib import Path


def cache_folder(cache_dir: str | None) -> Path:
    """`dataset.cache_dir`, or its default."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "spanloom"
    return Path(cache_dir or default).expanduser().absolute()
