"""`dataset.prompt_template` is a format string that names columns. It is never given to `str.format`."""

import functools
import string

from app.messages import UserError, first_line

_FORM = "Write a column as {NAME}, and a brace that is text as {{ or }}."


@functools.cache
def template_parts(template: str) -> tuple[tuple[str, str | None], ...]:
    """Return each run of literal text with the column that follows it, which is None where none does."""
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise UserError(f"dataset.prompt_template cannot be read: {first_line(error)}. {_FORM}") from None
    for _, name, spec, conversion in parts:
        if name is not None and (spec or conversion or not name.strip() or "." in name or "[" in name):
            written = name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")
            raise UserError(
                f"dataset.prompt_template has {{{written:.60}}}, and can only name columns, with no attribute, index "
                f"or format. {_FORM} For anything else, set dataset.transform."
            )
    if all(name is None for _, name, _, _ in parts):
        raise UserError(f"dataset.prompt_template names no column, so every record would have one prompt. {_FORM}")
    return tuple((text, name and name.strip()) for text, name, _, _ in parts)
