"""Draws a chart's lines and axes. Its words are left to the page, where any script has a font."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from hf_multiloss.reporting.runs import Point

MOST_POINTS, MOST_MARKERS = 250, 30
RANGE_FOR_LOG_SCALE = 30
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "report",  # the same logs give the same file
    "font.size": 9,
    "axes.edgecolor": "#c5cad3",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e8eaee",
    "xtick.color": "#5b6472",
    "ytick.color": "#5b6472",
    "ytick.left": False,
}


class Line(NamedTuple):
    label: str
    colour: str
    points: Sequence[Point]
    dashed: bool = False
    width: float = 1.7


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    note: str = ""
    limits: tuple[float, float] | None = None
    level: float | None = None  # marked by a dotted line
    is_score: bool = False  # which may start near 0, so a wide range calls for no log scale

    @property
    def gaps(self) -> int:
        return sum(not math.isfinite(value) for line in self.lines for _, value in line.points)

    @property
    def is_logarithmic(self) -> bool:
        values = [value for line in self.lines for _, value in line.points if math.isfinite(value)]
        return not self.is_score and bool(values) and 0 < RANGE_FOR_LOG_SCALE * min(values) < max(values)


def draw(chart: Chart, last_step: int, stands_alone: bool = False) -> bytes:
    """As SVG for the page, or as a PNG that stands alone, with a legend."""
    with matplotlib.style.context(["default", STYLE]):  # whatever the user's own style is
        figure = Figure(figsize=(3.7, 2.2))
        axes = figure.add_axes((0.135, 0.12, 0.83, 0.84))
        _set_up(axes, chart, max(last_step, 1))
        for line in chart.lines:
            _plot(axes, line)
        low, high = axes.get_ylim()
        if chart.is_logarithmic:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,), numticks=7))
        picture = io.BytesIO()
        if stands_alone:
            axes.legend(axes.lines, [line.label for line in chart.lines], frameon=False)
            figure.savefig(picture, format="png", dpi=170)
        else:
            figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()


def _set_up(axes: Axes, chart: Chart, last_step: int) -> None:
    axes.set_xlim(-0.02 * last_step, 1.02 * last_step)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if chart.is_logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.4g}")
    if chart.limits:
        axes.set_ylim(chart.limits[0] - 0.04, chart.limits[1] + 0.04)
    if chart.level is not None:
        axes.axhline(chart.level, color="#5b6472", linewidth=1, linestyle=":")


def _plot(axes: Axes, line: Line) -> None:
    """A long line becomes the means of its stretches, in a band that keeps every spike."""
    steps, values = np.array(line.points, dtype=float).T
    values[~np.isfinite(values)] = np.nan
    if len(steps) > MOST_POINTS:
        stretches = [part[~np.isnan(part)] for part in np.array_split(values, MOST_POINTS)]
        steps = np.array([part.mean() for part in np.array_split(steps, MOST_POINTS)])
        low, values, high = (
            np.array([reduce(part) if len(part) else np.nan for part in stretches])
            for reduce in (np.min, np.mean, np.max)
        )
        axes.fill_between(steps, low, high, color=line.colour, alpha=0.2, linewidth=1)
    drawn = values[np.isfinite(values)]
    is_flat = len(drawn) > 1 and not np.ptp(drawn)
    axes.plot(
        steps,
        values,
        color=line.colour,
        linewidth=1.1 if line.dashed else line.width,
        linestyle="--" if line.dashed else "-",
        marker="o" if len(drawn) <= MOST_MARKERS and not is_flat else "",
        markersize=4.5 if line.dashed else 2.5,
        markerfacecolor="white" if line.dashed else line.colour,
    )
