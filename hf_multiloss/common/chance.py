"""When a head has learned nothing of use. The run's summary and `Predictor` must agree on it."""

from collections.abc import Mapping

ITC_AUROC, ITM_AUROC = "itc_auroc", "itm_auroc"
CHANCE = "chance_"  # before a metric's name: what guessing scores

# Guessing gives 0.5. A head below this ranks a wrong pair above a right one in over a third of the cases.
LEAST_AUROC = 0.65
FEWEST_IMAGES_TO_JUDGE = 8


def at_chance(name: str, scores: Mapping[str, float] | None) -> str | None:
    """The evidence, if the head with this metric is at chance. Without a score it is not."""
    if scores is None or scores.get(name, 1) >= LEAST_AUROC:
        return None
    head = "ITM head is" if name == ITM_AUROC else "embeddings are"
    return f"{head} at chance: {name} is {scores[name]:.2f} in validation, where guessing gives 0.50"
