"""Which of a run's metrics are shown, in the terminal and in the report, and what they say of the run."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hf_multiloss.common.chance import CHANCE, ITC_AUROC, ITM_AUROC, at_chance

# The first of these that a run has is its headline.
MAIN_METRICS = ("cider", "vqa_accuracy", "accuracy", "mean_recall")
# A loss's accuracy depends on the size of a step, and ITM's is 0.67 for a head that always says no.
NOT_SHOWN = ("bleu1", "bleu2", "bleu3", "loss", "itc_accuracy", "contrastive_accuracy", "itm_accuracy")
TIMINGS = ("runtime", "per_second", "preparation_time")
IMPROVEMENT = "improvement_"


class Judge(NamedTuple):
    """Tells whether training did any good, by the metric that picks the best model.

    Where that has not moved, as when CIDEr is 0 both times, `loss` decides.
    """

    metric: str
    greater_is_better: bool
    loss: str

    def improvement(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """One entry, which is above 0 if the result is the better model. None without scores from before."""
        found = {}
        for name, sign in ((self.metric, 1 if self.greater_is_better else -1), (self.loss, -1)):
            if f"before_{name}" in metrics and f"eval_{name}" in metrics:
                found = {
                    IMPROVEMENT + name: (gain := sign * (metrics[f"eval_{name}"] - metrics[f"before_{name}"]))
                }
                if gain:
                    break
        return found


def shown_names(metrics: Iterable[str]) -> list[str]:
    """Without their prefix, and the losses last."""
    names = [name.removeprefix("eval_") for name in metrics if name.startswith("eval_")]
    shown = (name for name in names if name not in NOT_SHOWN and not name.endswith(TIMINGS))
    shown = (name for name in shown if not name.startswith(CHANCE))
    return sorted(shown, key=lambda name: name.startswith("loss_"))


def columns(metrics: Mapping[str, float]) -> dict[str, str]:
    """The title for each prefix that the metrics have. Each split has its own chance levels."""
    titles = {
        "before": "before",
        "eval": "after",
        "eval_chance": "chance",
        "test": "test",
        "test_chance": "chance",
    }
    return {
        prefix: title
        for prefix, title in titles.items()
        if any(name.startswith(f"{prefix}_") for name in metrics)
    }


def main_metric(metrics: Mapping[str, object]) -> str:
    return next((name for name in MAIN_METRICS if f"eval_{name}" in metrics), "loss")


def useless_heads(metrics: Mapping[str, float]) -> list[str]:
    """What to tell the user of each head that ended at chance."""
    after = {name.removeprefix("eval_"): value for name, value in metrics.items() if name.startswith("eval_")}
    return [
        f"The model's {evidence}." for name in (ITC_AUROC, ITM_AUROC) if (evidence := at_chance(name, after))
    ]


def setback(metrics: Mapping[str, float]) -> str | None:
    """What to tell the user if the result is worse than the starting model."""
    if not any(key.startswith(IMPROVEMENT) for key in metrics):  # the results of an earlier release
        main = main_metric(metrics)
        metrics = {**metrics, **Judge(main, main != "loss", "loss").improvement(metrics)}
    name = next((key.removeprefix(IMPROVEMENT) for key in metrics if key.startswith(IMPROVEMENT)), None)
    if name is None or metrics[IMPROVEMENT + name] >= 0:  # so written, NaN is a setback
        return None
    before, after = metrics[f"before_{name}"], metrics[f"eval_{name}"]
    return (
        f"The result is WORSE than the starting model: {name} went from {before:.3f} to {after:.3f}. "
        "Keep the starting model, or try a lower --learning_rate or more data."
    )
