"""This module manages background work: a thread that prefetches, and processes that end with their parent."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def one_ahead(items: Iterable[T], abandoned: threading.Event | None = None) -> Iterator[T]:
    """Prefetch one item on a thread. An error is raised at its item's turn. `abandoned` is set when iteration ends."""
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


def exit_with_parent(parent: int | None = None, wanted: Callable[[], bool] = lambda: True) -> None:
    """End this process once its parent is gone, or it is no longer `wanted`.

    A process that is slow to start should be told its `parent`, which may be gone already.
    """
    parent = parent or os.getppid()

    def watch() -> None:
        while os.getppid() == parent and wanted():
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
