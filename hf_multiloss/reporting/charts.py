"""Which of the logged figures go into which chart."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

from hf_multiloss.reporting.plots import Chart, Line
from hf_multiloss.reporting.runs import Point, Run
from hf_multiloss.reporting.scores import main_metric

LOSS_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7f7f7f", "#222222")
# Others, so that a run or a pair is not taken for a loss.
OTHER_COLOURS = ("#5e3c99", "#d6456b", "#8a9a2b", "#17a2b8", "#8c564b", "#222222", "#b39ddb", "#f28e6b")
NEUTRAL = "#39424e"
# Two of ITM's three rows are negatives, so always saying "no match" scores two thirds.
ITM_CHANCE = 2 / 3


def loss_colours(runs: Sequence[Run]) -> dict[str, str]:
    return _coloured((name for run in runs for name in run.losses), LOSS_COLOURS)


def run_colours(runs: Sequence[Run]) -> dict[str, str]:
    return _coloured((run.name for run in runs), OTHER_COLOURS)


def steering_charts(run: Run, colours: Mapping[str, str]) -> list[Chart]:
    """One run's gradient norms, cosines and weights."""

    def per_loss(prefix: str) -> list[Line]:
        return [Line(name, colours[name], points) for name, points in run.named(prefix).items()]

    cosines = run.named("cosine_")
    pairs = sorted(sorted(cosines, key=lambda pair: _lowest(cosines[pair]))[: len(OTHER_COLOURS)])
    lines = [
        Line(pair.replace("_vs_", " and "), colour, cosines[pair])
        for pair, colour in _coloured(pairs, OTHER_COLOURS).items()
    ]
    left_out = f" The {len(pairs)} most opposed of {len(cosines)} pairs." * (len(pairs) < len(cosines))
    weights = per_loss("weight_")
    for place, line in enumerate(weights):  # wider under its equals, which would hide it
        equals = sum(other.points == line.points for other in weights[place + 1 :])
        weights[place] = line._replace(width=line.width + 3 * equals)
    return _drawable(
        Chart("Gradient norms", per_loss("grad_norm_"), "With the weights applied."),
        Chart("Cosines", lines, f"Below 0, two losses work against each other.{left_out}", (-1, 1), 0),
        Chart("Weights", weights),
    )


def progress_charts(runs: Sequence[Run], colours: Mapping[str, str]) -> list[Chart]:
    """Each loss, their total and their accuracies, with all runs in each chart."""
    charts = [Chart(f"{name} loss", _lines(runs, f"loss_{name}", one)) for name, one in colours.items()]
    varies = any(
        len({value for _, value in one}) > 1 for run in runs for one in run.named("weight_").values()
    )
    note = "Validation keeps the given weights." * varies
    charts.append(Chart("Weighted total", _lines(runs, "loss", NEUTRAL), note))
    for name, colour in colours.items():
        note, level = ("The dotted line is chance.", ITM_CHANCE) if name == "itm" else ("", None)
        lines = _lines(runs, f"{name}_accuracy", colour)
        charts.append(Chart(f"{name} accuracy", lines, note, (0, 1), level, is_score=True))
    return _drawable(*charts)


def score_charts(runs: Sequence[Run]) -> list[Chart]:
    """The metric that each run is judged by."""
    names = sorted({main_metric(run.series) for run in runs} - {"loss"})
    return _drawable(*(Chart(name, _lines(runs, name, NEUTRAL), is_score=True) for name in names))


def _drawable(*charts: Chart) -> list[Chart]:
    return [chart for chart in charts if chart.lines]


def _lines(runs: Sequence[Run], key: str, colour: str) -> list[Line]:
    lines, of_run = [], run_colours(runs)
    for run in runs:
        for label, prefix in (("training", ""), ("validation", "eval_")):
            if points := run.series.get(prefix + key):
                name, shade = (label, colour) if len(runs) == 1 else (run.name, of_run[run.name])
                lines.append(Line(name, shade, points, dashed=bool(prefix)))
    return lines


def _coloured(names: Iterable[str], colours: Sequence[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(colours)))


def _lowest(points: Sequence[Point]) -> float:
    return min((value for _, value in points if math.isfinite(value)), default=1)
