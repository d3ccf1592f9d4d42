"""This module prints messages safely, and defines the errors that end a command without a traceback."""

import io
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

# Control characters, and the marks that reorder text: data must not steer the terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

HIDDEN = "***"
# A URL holds a secret after its user's name, in place of that name, or as a parameter. Each pattern's group is kept.
_SECRETS = (
    re.compile(r"(://[^\s:/]*:)(?:(?!://)\S)+(?=@)"),
    re.compile(r"(https?://)[^\s:/@]+(?=@[^\s@/]*(?:[\s/]|$))"),
    re.compile(r"([?&;][\w-]{0,30}(?:password|passwd|pwd|secret|token|api_?key|signature)=)[^\s&;'\"]+", re.I),
)
# The options of a user's own code may have any name. A tokenizer's special token, such as `eos_token`, is no secret.
_SECRET_KEY = re.compile(
    r"passw|pwd|secret|credential|authoriz|(api|access|private)[_-]?key|(^|\.)key$|(?<!eos_)(?<!bos_)(?<!pad_)token$",
    re.I,
)


class UserError(Exception):
    """The user can fix this mistake. The message names the cause and the fix; the commands show no traceback."""


class Stopped(SystemExit):
    """A signal ended the job in good order. It ends a sweep too."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def without_secrets(text: str) -> str:
    """Return the text with `HIDDEN` in place of the password or token of each URL in it."""
    for pattern in _SECRETS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def public_setting(value: Any, key: str = "") -> Any:
    """Return a setting, or a mapping of settings, without URLs' secrets and the values of keys that name a secret."""
    if value is not None and not isinstance(value, bool) and _SECRET_KEY.search(key):
        return HIDDEN
    if isinstance(value, dict):
        return {name: public_setting(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [public_setting(item) for item in value]
    return without_secrets(value) if type(value) is str else value


def public_override(override: str) -> str:
    """Return `KEY=VALUE` with the value hidden if the key, or a key inside its braces, names a secret."""
    key, _, value = override.partition("=")
    names = [key, *re.findall(r"[{,]\s*([\w.-]+)\s*:", value)]
    return f"{key}={HIDDEN}" if any(map(_SECRET_KEY.search, names)) else without_secrets(override)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def in_bytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def say(text: str) -> None:
    print(printable(text), flush=True)


def escape_unencodable() -> None:
    """Make stdout escape any character that the terminal's encoding lacks, as Python does on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def closed_pipe() -> int:
    """Discard further output, and return the exit status for a pipe that a reader such as `head` has closed."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 128 + signal.SIGPIPE


@contextmanager
def command_output() -> Iterator[None]:
    """Keep a command from ending in a traceback on a closed pipe, or on text that the terminal cannot encode."""
    escape_unencodable()
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        sys.exit(closed_pipe())


@contextmanager
def silenced() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def warn(text: str) -> None:
    print(f"Warning: {printable(text)}", file=sys.stderr, flush=True)


def drop_from_log(logger: str, text: str) -> None:
    """Leave out a library's warning that a user of Spanloom cannot act on."""
    logging.getLogger(logger).addFilter(lambda record: text not in record.getMessage())
