"""This module tells which files in `output_dir` Spanloom wrote. It never changes any others."""

from collections.abc import Iterable
from pathlib import Path

import yaml

from app.messages import UserError

_SAVED_GROUPS = {"version", "output_dir", "model", "dataset", "collator", "parallel", "optimizer", "train"}
_CARD_TAG = b"\n- spanloom\n"
_RUN_FILES = ("metrics.jsonl", "report.html", "answers.json", "findings.json", "starts.json")


def require_own(folder: Path, exports: Iterable[Path]) -> None:
    """Refuse a folder in which the run would overwrite or rename anything of the user's."""
    foreign = [path for path in exports if path.exists() and not is_own_export(path)]
    if (folder / "config.yaml").exists() and not _is_own_config(folder):
        foreign.append(folder / "config.yaml")
    if not holds_run(folder):
        foreign += [path for name in _RUN_FILES if (path := folder / name).exists() and path.stat().st_size]
    if foreign:
        raise UserError(
            f"This run would write {' and '.join(map(str, foreign))}, but what is there is not from a Spanloom run "
            "in this folder. Nothing was changed. Set another output_dir, or move that out of the way."
        )


def require_unused(folder: Path, others: Iterable[Path]) -> None:
    """Refuse to overwrite a run's usual files or the `others`. This is for a job that cannot resume."""
    paths = [*(folder / name for name in ("config.yaml", *_RUN_FILES)), *others]
    if existing := next(filter(Path.exists, paths), None):
        raise UserError(f"{existing} would be overwritten. Nothing was changed. Set another output_dir.")


def holds_run(folder: Path) -> bool:
    return _is_own_config(folder) or _has_checkpoints(folder)


def is_own_export(path: Path) -> bool:
    """Recognise an export by its model card. A card may be rewritten, so the run's last file also marks model/."""
    if not holds_run(path.parent) or not path.is_dir():
        return False
    card = path / "README.md"
    has_card = card.is_file() and _CARD_TAG in card.read_bytes()
    return has_card or (path.name == "model" and (path.parent / "answers.json").exists())


def _has_checkpoints(folder: Path) -> bool:
    return any(folder.glob("checkpoints/step-*/checkpoint.json"))


def _is_own_config(folder: Path) -> bool:
    """Alone in its folder, a saved config is a copy that the user has put there."""
    if not ((folder / "metrics.jsonl").exists() or _has_checkpoints(folder)):
        return False
    try:
        saved = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    return isinstance(saved, dict) and set(saved) >= _SAVED_GROUPS
