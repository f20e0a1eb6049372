"""Each loss's weight at each step: as given, then scheduled, then balanced."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import TrainerCallback

from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.reporting.findings import diagnose
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.arguments.weight_syntax import Point
from hf_multiloss.training.hardware.model_handle import ModelHandle
from hf_multiloss.training.weights.balancers import BALANCERS, StepWeights
from hf_multiloss.training.weights.monitor import Measurement, is_due, measure

# A solved head is steep: in full, its gradient is about seven times that of a pretrained decoder.
REACH_BESIDE_ANOTHER_LOSS = 0.03


class LossWeights:
    """`done` counts the steps before the one in question, of `total`."""

    def __init__(self, model: ModelHandle, args: MultiLossArguments) -> None:
        self._model, self._args = model, args
        self._losses, self._schedule = model.plain.losses, args.weight_points
        self.balancer = BALANCERS[args.loss_balancing](self._losses)

    def at(self, done: int, total: int) -> StepWeights:
        given, model = self._losses.weights, self._model.plain
        scheduled = {
            name: scheduled_weight(self._schedule.get(name, []), weight, done, total)
            for name, weight in given.items()
        }
        return StepWeights(
            self.balancer.balance(scheduled),
            {name: scheduled[name] / given[name] for name in self._schedule},
            {name: model.head_reach for name in sorted(model.losses_on_new_heads()) if model.head_reach < 1},
        )

    def wants_measurement(self, done: int, total: int) -> bool:
        return len(self._losses.active) > 1 and is_due(done + 1, total, self._args)

    def measure(self, batches: Sequence[dict[str, Any]]) -> Measurement | None:
        return measure(self._model.unsharded(), batches, self._args)


class WarnOfFindings(TrainerCallback):
    """Says once what the logs show to be wrong with the losses."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._judged_at = 0
        self._told = {finding.subject for finding in diagnose(state.log_history)}

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        step = state.global_step
        # It reads the whole history, so in a long run it waits until that has grown by a twentieth.
        is_news = "loss" in logs and is_due(step, state.max_steps, args) and step > 1.05 * self._judged_at
        if is_news or "train_loss" in logs:
            self._judged_at = step
            for finding in diagnose(state.log_history):
                if finding.subject not in self._told:
                    self._told.add(finding.subject)
                    args.warn(finding.text)


def scheduled_weight(points: list[Point], start: float, step: int, total: int) -> float:
    """Straight lines from `start` at step 0 through the points, and flat after the last."""
    knots = {0.0: start} | {one.when * (total / 100 if one.is_percent else 1): one.weight for one in points}
    steps = sorted(knots)
    return float(np.interp(step, steps, [knots[one] for one in steps]))


def head_reach(model: MultiLossModel, step: int, warmup_steps: int | None) -> float:
    """The share of new heads' gradient that reaches the towers.

    Adam divides a share out of any weight that no other loss reaches. So a warm-up passes nothing, and by
    default such weights have `encoder_learning_rate`.
    """
    if warmup_steps is not None:
        return float(step >= warmup_steps)
    return REACH_BESIDE_ANOTHER_LOSS if model.has_steering_loss() else 1.0
