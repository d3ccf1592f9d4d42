"""What Spanloom says to its user."""

import io
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

# Control characters, and the marks that reorder text: data must not steer the terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix; the commands show no traceback."""


class Stopped(SystemExit):
    """A signal ended the job in good order. It ends a sweep too."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def in_bytes(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def say(text: str) -> None:
    print(printable(text), flush=True)


def escape_unencodable() -> None:
    """A character that the terminal's encoding lacks is printed as an escape, as Python does on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def closed_pipe() -> int:
    """The exit status once a reader such as `head` has had enough. Further output goes nowhere."""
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
