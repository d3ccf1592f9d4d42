"""Work on the next item while the caller uses this one."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import TypeVar

T = TypeVar("T")


def one_ahead(items: Iterable[T], abandoned: Event | None = None) -> Iterator[T]:
    """An item's error is raised when its turn comes. `abandoned` is set once no more are wanted."""
    remaining = iter(items)
    with ThreadPoolExecutor(1) as background:
        try:
            coming = background.submit(next, remaining, None)
            while (current := coming.result()) is not None:
                coming = background.submit(next, remaining, None)
                yield current
        finally:
            if abandoned is not None:
                abandoned.set()
