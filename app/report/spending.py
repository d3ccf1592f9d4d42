"""The launcher keeps starts.json, which says how long each start of a run has held its devices, and at what price."""

import json
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from app.files import published_file, set_aside
from app.messages import warn

STARTS = "starts.json"
_VERSION = 1
_SAVE_SECONDS = 30


@dataclass(frozen=True)
class Start:
    step: int
    """The start began after this step."""
    gpus: int
    price_per_gpu_hour: float | None
    seconds: float = 0.0

    @property
    def gpu_hours(self) -> float:
        return self.gpus * self.seconds / 3600


class StartTimer:
    """The time is saved as the run goes on, so a start that is killed still counts, but for its last half minute."""

    def __init__(self, folder: Path, start: Start, began: float) -> None:
        """`began` is the value of `time.monotonic` when the job began."""
        self._path, self._start, self._began = folder / STARTS, start, began
        self._saved: float | None = None
        earlier = _read(self._path)
        if earlier is None:
            kept = set_aside(self._path, "starts-unread{}.json")
            warn(f"{self._path} cannot be read, so the time of earlier starts is not counted. It is now {kept}.")
        self._earlier = earlier or []

    def update(self, last: bool) -> None:
        now = time.monotonic()
        if not last and self._saved is not None and now - self._saved < _SAVE_SECONDS:
            return
        self._saved = now
        starts = [*self._earlier, replace(self._start, seconds=now - self._began)]
        try:
            with published_file(self._path) as partial:
                saved = {"version": _VERSION, "starts": list(map(asdict, starts))}
                partial.write_text(json.dumps(saved, indent=1), encoding="utf-8")
        except OSError as error:
            warn(f"Could not write {self._path}: {error.strerror}.")


def spent(folder: Path) -> dict[str, str]:
    """Return a run's time, GPU hours and cost over all of its starts, by title. A run that was not timed has none."""
    if not (starts := _read(folder / STARTS)):
        return {}
    total = in_time(sum(start.seconds for start in starts))
    total += f", over {len(starts)} starts" if starts[1:] else ""
    total += f"; steps 1 to {starts[0].step:,} were not timed" if starts[0].step else ""
    found = {"Total time": total}
    prices = [start.price_per_gpu_hour for start in starts if start.price_per_gpu_hour is not None]
    if not any(start.gpus for start in starts):
        return found | (
            {"Cost": "none, since train.price_per_gpu_hour is for GPUs and none was used"} if prices else {}
        )
    found["GPU hours"] = in_figures(sum(start.gpu_hours for start in starts))
    if prices:  # a start that was given no price has the latest one
        paid = [prices[-1] if start.price_per_gpu_hour is None else start.price_per_gpu_hour for start in starts]
        cost = sum(price * start.gpu_hours for price, start in zip(paid, starts, strict=True))
        found["Cost"] = f"{cost:,.2f}, at {' and '.join(f'{price:g}' for price in dict.fromkeys(paid))} a GPU hour"
    return found


def in_time(*seconds: float) -> str:
    """Word a time, or the ends of a range, in one unit."""
    unit, size = ("s", 1) if max(seconds) < 120 else ("min", 60) if max(seconds) < 7200 else ("h", 3600)
    return f"{in_figures(*(own / size for own in seconds))} {unit}"


def in_figures(*values: float) -> str:
    """Word a number, or the ends of a range: whole from 10 on, and with two significant digits below that."""
    return " to ".join(
        f"{value:,.0f}" if value >= 10 else f"{float(f'{value:.2g}'):f}".rstrip("0").rstrip(".") for value in values
    )


def _read(path: Path) -> list[Start] | None:
    """Return None if the file is there but is not of this format."""
    try:
        saved = json.loads(path.read_bytes())
        return [Start(**start) for start in saved["starts"]] if saved["version"] == _VERSION else None
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError):
        return None
