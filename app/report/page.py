"""Self-contained pages: no script, and nothing to fetch. All that they are given is escaped."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from app.arithmetic import ceil_div
from app.messages import printable, warn

Curve = tuple[Sequence[float], Sequence[float]]
Charts = Mapping[str, Mapping[str, Curve]]
"""Curves by their labels, by the title of their chart."""

_MOST_POINTS = 1000
_MOST_MARKED = 30


def write_page(path: Path, title: str, charts: Charts, **sections: Any) -> None:
    """page.html lists the sections. A page is not worth failing a run for."""
    environment = jinja2.Environment(autoescape=True, finalize=lambda value: printable(str(value)))
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    drawn = {name: kept for name, curves in charts.items() if (kept := {k: c for k, c in curves.items() if c[0]})}
    page = template.render(title=title, charts=", ".join(drawn), image=_draw(drawn) if drawn else "", **sections)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        warn(f"Could not write {path}: {error.strerror}.")


def _draw(charts: Charts) -> str:
    """As an SVG file in base 64."""
    # Slow, and not needed by a command that fails at once.
    import numpy as np
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler
    from matplotlib.ticker import MaxNLocator

    lines = cycler(linestyle=["-", "--", ":"]) * cycler(color=colormaps["tab10"](range(10)).tolist())
    style = {"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False, "axes.prop_cycle": lines}
    with rc_context(style | {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9}):
        rows = ceil_div(len(charts), 2)
        figure = Figure((10, 2.9 * rows))
        figure.subplots_adjust(0.07, 0.17 / rows, 0.98, 1 - 0.12 / rows, wspace=0.2, hspace=0.45)
        for number, (title, curves) in enumerate(charts.items(), start=1):
            axes = figure.add_subplot(rows, 2, number)
            for label, curve in curves.items():
                points = np.array(curve, dtype=np.float64)
                if points.shape[1] > _MOST_POINTS:  # the means of runs of steps
                    points = np.stack([run.mean(axis=1) for run in np.array_split(points, _MOST_POINTS, axis=1)], 1)
                axes.plot(
                    *points, label=printable(label), marker="o" if points.shape[1] <= _MOST_MARKED else "", markersize=3
                )
            axes.set_title(title, loc="left", fontweight="bold")
            axes.set_xlabel("Step")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.grid(alpha=0.25)
            if any(curves):
                axes.legend(frameon=False, ncols=1 + len(curves) // 8)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()
