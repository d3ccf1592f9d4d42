"""Progress is shown as a bar on a terminal, and as occasional whole lines in a log file."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self, TextIO, TypeVar

from tqdm import tqdm

from app.messages import printable

T = TypeVar("T")

_BAR = "{desc} {n}/{total} |{bar}| {remaining} left{postfix}"
_LOG_SECONDS = 10


class ProgressBar:
    """A `transient` bar shows only if the work takes a while, and leaves nothing on a terminal."""

    def __init__(self, title: str, total: int, done: int = 0, transient: bool = False, shown: bool = True) -> None:
        self._title, self._total, self._done, self._first = title, total, done, done
        self._transient, self._in_log = transient, shown and not sys.stderr.isatty()
        self._began = self._logged = time.monotonic()
        hidden, delay = self._in_log or not shown, int(transient)
        self._bar = tqdm(
            desc=title, total=total, initial=done, leave=not transient, disable=hidden, bar_format=_BAR, delay=delay
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def restart_clock(self) -> None:
        """Leave the time so far out of the estimate of the time left. Call this before the first `advance`."""
        self._began = time.monotonic()
        self._bar.unpause()

    def advance(self, status: str = "") -> None:
        self._done += 1
        if status:
            self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if not self._in_log:
            return
        now, at_an_end = time.monotonic(), self._done in (self._first + 1, self._total)
        if now - self._logged >= _LOG_SECONDS or (at_an_end and not self._transient):
            left = tqdm.format_interval((now - self._began) / (self._done - self._first) * (self._total - self._done))
            line = f"{self._title} {self._done}/{self._total}, {left} left"
            print(f"{line}, {status}" if status else line, file=sys.stderr, flush=True)
            self._logged = now

    def over(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    def write(self, text: str, file: TextIO | None = None) -> None:
        """Print `text` on a line of its own, even where the output reaches the terminal through a pipe."""
        self._bar.clear()
        print(printable(text), file=file, flush=True)
        self._bar.refresh()
