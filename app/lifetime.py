"""No helper process outlives the one that started it."""

import os
import threading
import time
from collections.abc import Callable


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
