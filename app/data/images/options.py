"""`dataset.image_options` changes the settings of the image processor, both for a run and in its export."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from app.messages import UserError

# These say how a result is returned, and Spanloom relies on them.
_RESERVED = {"return_tensors", "device", "data_format", "input_data_format", "return_row_col_info"}
# Qwen's processors take these older names in preference to the entries of `size`.
_OLDER_SIZES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


def with_options(saved: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return an image processor's saved settings with the options applied. A size keeps the entries not given."""
    settings = dict(saved)
    for name, value in options.items():
        before = saved.get(name)
        is_partial = isinstance(value, dict) and isinstance(before, dict) and value.keys() <= before.keys()
        settings[name] = {**saved[name], **value} if is_partial else value
    if isinstance(size := options.get("size"), dict):
        for edge, older in _OLDER_SIZES.items():
            if edge in size and older not in options:
                settings.pop(older, None)
    return settings


def require_known(options: Mapping[str, Any], image_processor: Any) -> None:
    known = sorted(image_processor.valid_kwargs.__annotations__.keys() - _RESERVED)
    for name, value in options.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
            hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(known)}."
            raise UserError(f"dataset.image_options.{name} is no option of {type(image_processor).__name__}. {hint}")
        if value is None:
            raise UserError(f"dataset.image_options.{name} is null. Give it a value, or remove it.")


def set_by_each_call(options: Mapping[str, Any], processor: Any) -> list[str]:
    """Return the options that a processor overrides whenever it is called, whatever its files say."""
    older_defaults = getattr(processor.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
    return sorted(options.keys() & {*getattr(processor, "images_kwargs", ()), *older_defaults})


def write_image_options(folder: Path, options: Mapping[str, Any]) -> None:
    """Patch the processor's files in `folder`, so that `AutoProcessor.from_pretrained(folder)` has the options."""
    if not options:
        return
    for name, key in (("processor_config.json", "image_processor"), ("preprocessor_config.json", None)):
        if not (path := Path(folder, name)).exists():
            continue
        saved = json.loads(path.read_bytes())
        if key is None:
            saved = with_options(saved, options)
        elif key in saved:
            saved[key] = with_options(saved[key], options)
        else:
            continue
        path.unlink()  # it may be a link into the hub's cache
        path.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
