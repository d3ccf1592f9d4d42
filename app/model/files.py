"""Faults in a model's folder that transformers would pass over, or report as something else."""

import json
from collections.abc import Iterable
from pathlib import Path

from app.messages import UserError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json")


def require_intact(paths: Iterable[Path]) -> None:
    """Those that exist must be what their names say, as far as their first bytes or their JSON show."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            opening = file.read(len(_LFS_POINTER))
        if opening == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
        if not opening:
            raise UserError(f"{path} is empty. Copy or download it again.")
        if path.suffix == ".json":
            _require_object(path)


def _require_object(path: Path) -> None:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it, or download it again.") from None
    needed = "weight_map" if path.name.endswith(".index.json") else "model" if path.name == "tokenizer.json" else None
    if not isinstance(content, dict) or (needed and not content.get(needed)):
        raise UserError(f"{path} has no {f'`{needed}`' if needed else 'settings'}. Copy or download it again.")
