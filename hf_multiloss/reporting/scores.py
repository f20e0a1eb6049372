"""Which of a run's metrics are shown, in the terminal and in the report, and what they say of the run."""

from collections.abc import Iterable, Mapping

# The first of these that a run has tells whether it did any good.
VERDICT_METRICS = ("cider", "vqa_accuracy", "accuracy", "mean_recall")
NOT_SHOWN = ("bleu1", "bleu2", "bleu3", "loss")
TIMINGS = ("runtime", "per_second", "preparation_time")


def shown_names(metrics: Iterable[str]) -> list[str]:
    """Without their prefix, and the losses last."""
    names = [name.removeprefix("eval_") for name in metrics if name.startswith("eval_")]
    shown = (name for name in names if name not in NOT_SHOWN and not name.endswith(TIMINGS))
    return sorted(shown, key=lambda name: name.startswith("loss_"))


def columns(metrics: Mapping[str, float]) -> dict[str, str]:
    """The title for each prefix that the metrics have."""
    titles = {"before": "before", "eval": "after", "test": "test"}
    prefixes = {name.partition("_")[0] for name in metrics}
    return {prefix: title for prefix, title in titles.items() if prefix in prefixes}


def main_metric(metrics: Mapping[str, object]) -> str:
    return next((name for name in VERDICT_METRICS if f"eval_{name}" in metrics), "loss")


def setback(metrics: Mapping[str, float]) -> str | None:
    """What to tell the user if the result is worse than the starting model."""
    name = main_metric(metrics)
    before, after = metrics.get(f"before_{name}"), metrics.get(f"eval_{name}")
    sign = -1 if name == "loss" else 1
    if before is None or after is None or sign * after >= sign * before:  # so written, NaN is a setback
        return None
    return (
        f"The result is WORSE than the starting model: {name} went from {before:.3f} to {after:.3f}. "
        "Keep the starting model, or try a lower --learning_rate or more data."
    )
