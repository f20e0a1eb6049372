"""When a run evaluates and saves, and how fast new heads are let in."""

import math

from transformers import IntervalStrategy
from transformers.trainer_utils import SaveStrategy

from hf_multiloss.data.errors import InputError
from hf_multiloss.training.arguments import MultiLossArguments

EVALUATIONS_PER_RUN = 5
MOST_STEPS_BETWEEN_CHECKPOINTS = 2000
DEFAULT_HEAD_WARMUP_STEPS = 200


def plan_checkpoints(args: MultiLossArguments, steps_per_epoch: int, can_evaluate: bool, metric: str) -> None:
    """Fills in what the user left open, so that every evaluated model is also saved and can be the best."""
    asked = args.requested_schedule
    total = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)
    whole_epochs = steps_per_epoch * max(1, math.ceil(total / steps_per_epoch / EVALUATIONS_PER_RUN))
    interval = asked["eval_steps"] or asked["save_steps"] or min(whole_epochs, MOST_STEPS_BETWEEN_CHECKPOINTS)

    by_default = "epoch" if asked["save_strategy"] == "epoch" else "steps"
    evaluation = asked["eval_strategy"] or (by_default if can_evaluate else "no")
    args.eval_strategy = IntervalStrategy(evaluation)
    args.save_strategy = SaveStrategy(
        asked["save_strategy"] or ("epoch" if evaluation == "epoch" else "steps")
    )
    # Trainer reads a number below 1 as a share of the run.
    args.eval_steps, args.save_steps = (
        math.ceil(steps * total if steps < 1 else steps)
        for steps in (interval, asked["save_steps"] or interval)
    )

    in_time = args.save_strategy == evaluation and (
        evaluation == "epoch" or args.eval_steps % args.save_steps == 0
    )
    can_keep_best = evaluation != "no" and (in_time or args.save_strategy == "best")
    if asked["load_best_model_at_end"] and not can_keep_best:
        raise InputError(
            "--load_best_model_at_end needs a checkpoint at every evaluation. "
            "Give evaluation data, and the same strategy and steps for evaluating and saving."
        )
    args.load_best_model_at_end = can_keep_best and asked["load_best_model_at_end"] is not False
    if can_keep_best:
        args.metric_for_best_model = asked["metric_for_best_model"] or metric
        if asked["metric_for_best_model"] is None or "loss" in args.metric_for_best_model:
            args.greater_is_better = "loss" not in args.metric_for_best_model


def head_reach(step: int, warmup_steps: int | None) -> float:
    """The share of new heads' gradient that reaches the towers: from 0 at the first step, up to 1."""
    steps = DEFAULT_HEAD_WARMUP_STEPS if warmup_steps is None else warmup_steps
    return min(1.0, step / steps) ** 2 if steps else 1.0
