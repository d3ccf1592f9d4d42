"""Progress: a bar on a terminal, and whole lines now and then in a log file."""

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
    """A `passing` one shows only if the work takes a while, and leaves nothing on a terminal."""

    def __init__(self, title: str, total: int, done: int = 0, passing: bool = False, shown: bool = True) -> None:
        self._title, self._total, self._done, self._first = title, total, done, done
        self._passing, self._in_log = passing, shown and not sys.stderr.isatty()
        self._began = self._logged = time.monotonic()
        hidden, delay = self._in_log or not shown, int(passing)
        self._bar = tqdm(
            desc=title, total=total, initial=done, leave=not passing, disable=hidden, bar_format=_BAR, delay=delay
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def restart_clock(self) -> None:
        """Before the first `advance`: the time so far says nothing of the time that is left."""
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
        if now - self._logged >= _LOG_SECONDS or (at_an_end and not self._passing):
            left = tqdm.format_interval((now - self._began) / (self._done - self._first) * (self._total - self._done))
            line = f"{self._title} {self._done}/{self._total}, {left} left"
            print(f"{line}, {status}" if status else line, file=sys.stderr, flush=True)
            self._logged = now

    def over(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    def write(self, text: str, file: TextIO | None = None) -> None:
        """On a line of its own, even where the output goes to the terminal through a pipe."""
        self._bar.clear()
        print(printable(text), file=file, flush=True)
        self._bar.refresh()
