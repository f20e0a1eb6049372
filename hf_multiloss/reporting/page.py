"""Fills the report's template."""

import base64
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hf_multiloss.common.dominance import DOMINANT_RATIO
from hf_multiloss.common.run_files import MISFITS, read_object
from hf_multiloss.reporting import charts, scores
from hf_multiloss.reporting.findings import Balance, Finding, diagnose, final_balance
from hf_multiloss.reporting.gallery import galleries
from hf_multiloss.reporting.plots import Chart, draw
from hf_multiloss.reporting.runs import Run
from hf_multiloss.reporting.templating import templates


class Summary(NamedTuple):
    """What the page says of one run."""

    run: Run
    metrics: dict[str, float]
    columns: dict[str, str]
    main_metric: str
    setback: str | None
    useless_heads: list[str]
    findings: list[Finding]
    balance: Balance | None
    charts: list[Chart]
    misfits: dict[str, Any]


def render(runs: Sequence[Run]) -> str:
    colours, last_step = charts.loss_colours(runs), max(run.steps for run in runs)
    summaries = [_summary(run, colours) for run in runs]
    return (
        templates()
        .get_template("report.html")
        .render(
            svg=lambda chart: base64.b64encode(draw(chart, last_step)).decode(),
            summaries=summaries,
            compares=len(runs) > 1,
            metric_names=scores.shown_names(
                sorted({key for one in summaries for key in one.metrics}, key=_order)
            ),
            progress=charts.progress_charts(runs, colours),
            score_charts=charts.score_charts(runs),
            galleries=galleries(runs),
            loss_colours=colours,
            run_colours=charts.run_colours(runs),
            dominant_ratio=DOMINANT_RATIO,
        )
    )


def _summary(run: Run, colours: dict[str, str]) -> Summary:
    metrics = run.results or run.last_evaluation
    titles = scores.columns(metrics)
    if metrics and not run.results:
        titles |= {"eval": f"step {metrics['step']:,}"}
    return Summary(
        run,
        metrics,
        titles,
        scores.main_metric(metrics),
        scores.setback(metrics),
        scores.useless_heads(metrics),
        diagnose(run.logs),
        final_balance(run),
        charts.steering_charts(run, colours),
        read_object(run.folder / MISFITS) if run.results else {},
    )


def _order(metric: str) -> tuple[bool, str]:
    """The saved order is by letter, with r10 before r5, and re-ranked recalls amid the plain ones."""
    return "reranked_" in metric, re.sub(r"\d+", lambda digits: digits[0].zfill(9), metric)
