"""An ablation's results as a Markdown table."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from hf_multiloss.common.errors import InputError
from hf_multiloss.reporting.scores import shown_names

Results = Sequence[Mapping[str, float]]  # a run's `all_results.json` for each seed

# The 97.5th percentile of Student's t, for 2, 3, ... seeds. The last one serves for any more.
STUDENT_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)
NO_VALUE = "n/a"
SEVERAL_SEEDS = (
    "Mean ± standard deviation over seeds {seeds}. A difference is from {reference} on the {split} split, "
    "seed by seed, with its 95% interval over seeds. It is bold if that excludes 0, and otherwise within the "
    "noise. The time is that of the fastest seed."
)
ONE_SEED = (
    "Seed {seeds} alone, so the noise is unknown. A difference is from {reference} on the {split} split."
)


def table(results: Mapping[str, Results], metrics: Sequence[str], seeds: Sequence[int]) -> str:
    """The first setting is the one that the others are compared with."""
    (reference_name, reference), *_ = results.items()
    known = {name for runs in results.values() for run in runs for name in run}
    if not (shown := [metric for metric in metrics if f"eval_{metric}" in known]):
        names = ", ".join(shown_names(sorted(known)))
        raise InputError(f"No run has the metric {metrics[0]}. Choose --metrics from {names}.")
    split, title = ("test", "test") if f"test_{shown[0]}" in known else ("eval", "validation")
    splits = {"eval": "validation", split: title}

    def cells(runs: Results, metric: str) -> list[str]:
        means = [_mean(_values(runs, f"{prefix}_{metric}")) for prefix in splits]
        pair = (_values(one, f"{split}_{metric}") for one in (runs, reference))
        return [*means, "" if runs is reference else _difference(*pair)]

    header, start = ["Losses"], ["Before training"]
    for metric in shown:
        header += [*(f"{metric}, {name}" for name in splits.values()), "Difference"]
        start += [_mean(_values(reference, f"before_{metric}")), *[""] * len(splits)]
    rows = [[*header, "Training"], ["---"] * (len(header) + 1), [*start, ""]]
    for name, runs in results.items():
        seconds = [run["train_runtime"] for run in runs if "train_runtime" in run]
        scores = [cell for metric in shown for cell in cells(runs, metric)]
        rows.append([_as_code(name), *scores, f"{min(seconds):.0f} s" if seconds else NO_VALUE])
    note = (SEVERAL_SEEDS if len(seeds) > 1 else ONE_SEED).format(
        seeds=", ".join(map(str, seeds)), reference=_as_code(reference_name), split=title
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{note}\n"


def _values(runs: Results, name: str) -> list[float]:
    """Empty unless every seed has it."""
    return [run[name] for run in runs] if all(name in run for run in runs) else []


def _deviation(values: Sequence[float]) -> float:
    """`statistics.stdev` raises on the NaN of a run that diverged."""
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values) - 1)


def _mean(values: Sequence[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.3f}" if values else NO_VALUE
    return f"{fmean(values):.3f} ± {_deviation(values):.3f}"


def _difference(values: Sequence[float], reference: Sequence[float]) -> str:
    if not (values and reference):
        return NO_VALUE
    gaps = [value - other for value, other in zip(values, reference, strict=True)]
    if len(gaps) == 1:
        return f"{gaps[0]:+.3f}"
    margin = STUDENT_T[: len(gaps) - 1][-1] * _deviation(gaps) / math.sqrt(len(gaps))
    text = f"{fmean(gaps):+.3f} ± {margin:.3f}"
    # Equal gaps come from a coarse metric, and say nothing of the noise.
    return f"**{text}**" if abs(fmean(gaps)) > margin > 1e-9 else text


def _as_code(text: str) -> str:
    return "`" + " ".join(text.replace("`", "'").replace("|", r"\|").split()) + "`"
