"""What changes a loss's pull over a run: `--loss_schedule`, and the warm-up of new heads."""

import numpy as np

from hf_multiloss.training.arguments.weight_syntax import Point

DEFAULT_HEAD_WARMUP_STEPS = 200


def scheduled_weight(points: list[Point], start: float, step: int, total: int) -> float:
    """Straight lines from `start` at step 0 through the points, and flat after the last."""
    knots = {0.0: start} | {one.when * (total / 100 if one.is_percent else 1): one.weight for one in points}
    steps = sorted(knots)
    return float(np.interp(step, steps, [knots[one] for one in steps]))


def head_reach(step: int, warmup_steps: int | None) -> float:
    """The share of new heads' gradient that reaches the towers: from 0 at the first step, up to 1."""
    steps = DEFAULT_HEAD_WARMUP_STEPS if warmup_steps is None else warmup_steps
    return min(1.0, step / steps) ** 2 if steps else 1.0
