"""This module draws charts as SVG in base 64. matplotlib is slow to import, so only drawing here imports it."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from app.messages import printable

Curve = tuple[Sequence[float], Sequence[float]]
Charts = Mapping[str, Mapping[str, Curve]]
"""Each chart's title maps to its curves, which are keyed by their labels."""

_MOST_POINTS, _MOST_MARKED, _MOST_BINS = 1000, 30, 40
_LOOK = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 10, "axes.formatter.limits": (-3, 5)}


def line_charts(charts: Charts) -> dict[str, str]:
    """Draw each chart that has any points, and return the images by title."""
    drawn = {title: curves for title, curves in charts.items() if any(steps for steps, _ in curves.values())}
    return {title: _chart(printable(title), "Step", partial(_draw_lines, curves)) for title, curves in drawn.items()}


def histogram_chart(title: str, label: str, values: Any) -> str:
    """Draw a histogram of an array of integers."""
    low, high = int(values.min()), int(values.max())
    width = (high - low) // _MOST_BINS + 1
    edges = [low - 0.5 + at * width for at in range((high - low) // width + 2)]

    def draw(axes: Any) -> None:
        axes.hist(values, edges, edgecolor="white")
        axes.set_ylabel("Samples")
        axes.yaxis.get_major_locator().set_params(integer=True)

    return _chart(title, label, draw)


def _draw_lines(curves: Mapping[str, Curve], axes: Any) -> None:
    import numpy as np

    named = {}
    for label, curve in curves.items():  # an empty curve takes its colour too, so a run has one colour in every chart
        points = np.array(curve, dtype=np.float64)
        if points.shape[1] > _MOST_POINTS:  # a long curve is drawn as the means of consecutive steps
            points = np.stack([run.mean(axis=1) for run in np.array_split(points, _MOST_POINTS, axis=1)], 1)
        [line] = axes.plot(*points, marker="o" if points.shape[1] <= _MOST_MARKED else "", markersize=3)
        if label and curve[0]:
            named[printable(label)] = line
    if named:
        axes.legend(list(named.values()), list(named), frameon=False, ncols=1 + len(named) // 8)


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
