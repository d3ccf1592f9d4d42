"""Charts as SVG files in base 64. matplotlib is slow to import, so that is done only here and only when drawing."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from app.messages import printable

Curve = tuple[Sequence[float], Sequence[float]]
Charts = Mapping[str, Mapping[str, Curve]]
"""Curves by their labels, by the title of their chart."""

_MOST_POINTS, _MOST_MARKED, _MOST_BINS = 1000, 30, 40
_LOOK = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 10, "axes.formatter.limits": (-3, 5)}


def line_charts(charts: Charts) -> dict[str, str]:
    """By title. A chart with no points is left out."""
    drawn = {title: {label: curve for label, curve in curves.items() if curve[0]} for title, curves in charts.items()}
    return {title: _chart(title, "Step", _lines(curves)) for title, curves in drawn.items() if curves}


def histogram_chart(title: str, label: str, values: Any) -> str:
    """Of an array of whole numbers."""
    low, high = int(values.min()), int(values.max())
    width = (high - low) // _MOST_BINS + 1
    edges = [low - 0.5 + at * width for at in range((high - low) // width + 2)]

    def draw(axes: Any) -> None:
        axes.hist(values, edges, edgecolor="white")
        axes.set_ylabel("Samples")
        axes.yaxis.get_major_locator().set_params(integer=True)

    return _chart(title, label, draw)


def _lines(curves: Mapping[str, Curve]) -> Callable[[Any], None]:
    def draw(axes: Any) -> None:
        import numpy as np

        for label, curve in curves.items():
            points = np.array(curve, dtype=np.float64)
            if points.shape[1] > _MOST_POINTS:  # the means of runs of steps
                points = np.stack([run.mean(axis=1) for run in np.array_split(points, _MOST_POINTS, axis=1)], 1)
            axes.plot(
                *points, label=printable(label), marker="o" if points.shape[1] <= _MOST_MARKED else "", markersize=3
            )
        if any(curves):
            axes.legend(frameon=False, ncols=1 + len(curves) // 8)

    return draw


def _chart(title: str, x_label: str, draw: Callable[[Any], None]) -> str:
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler
    from matplotlib.ticker import MaxNLocator

    lines = cycler(linestyle=["-", "--", ":"]) * cycler(color=colormaps["tab10"](range(10)).tolist())
    style = {"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False, "axes.prop_cycle": lines}
    with rc_context(style | _LOOK):
        figure = Figure((5, 3))
        axes = figure.add_axes((0.14, 0.16, 0.83, 0.7))
        draw(axes)
        figure.suptitle(title, x=0.02, ha="left", fontsize=11, fontweight="bold")
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.set_axisbelow(True)
        axes.grid(alpha=0.25)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()
