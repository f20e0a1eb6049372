"""When a run evaluates and saves, and which model it keeps."""

import copy
import math
from typing import Any, NamedTuple

from transformers import IntervalStrategy
from transformers.trainer_utils import SaveStrategy

from hf_multiloss.common.errors import InputError
from hf_multiloss.training.arguments import MultiLossArguments

EVALUATIONS_PER_RUN = 5
MOST_STEPS_BETWEEN_CHECKPOINTS = 2000
FOR_THE_BEST = "needs a checkpoint at every evaluation: the same strategy and steps for evaluating and saving"


class Cadence(NamedTuple):
    eval_strategy: IntervalStrategy
    eval_steps: int
    save_strategy: SaveStrategy
    save_steps: int
    load_best_model_at_end: bool
    metric_for_best_model: str | None
    greater_is_better: bool | None
    lr_scheduler_kwargs: Any


def choose_cadence(args: MultiLossArguments, steps_per_epoch: int, metric: str | None) -> Cadence:
    """Fills in what the user left open, so that every evaluated model is also saved and can be the best.

    `metric` chooses the best model unless the user names another. It is None without evaluation data.
    An epoch has no steps if the trainer only scores.
    """
    by_default = "no" if metric is None else "epoch" if args.save_strategy == "epoch" else "steps"
    evaluation = IntervalStrategy(args.eval_strategy or by_default)
    saving = SaveStrategy(args.save_strategy or ("epoch" if evaluation == "epoch" else "steps"))
    eval_steps, save_steps = _intervals(args, steps_per_epoch or 1)

    in_time = saving == evaluation and (evaluation == "epoch" or eval_steps % save_steps == 0)
    can_keep_best = evaluation != "no" and (in_time or saving == "best")
    if args.load_best_model_at_end and not can_keep_best and steps_per_epoch:
        raise InputError(f"--load_best_model_at_end {FOR_THE_BEST}, and evaluation data.")
    if "no" not in (evaluation, saving) and not can_keep_best and steps_per_epoch:
        args.say(f"This run ends with its last model. Keeping the best {FOR_THE_BEST}.")
    keeps_best = can_keep_best and args.load_best_model_at_end is not False

    follows_metric = args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
    name = args.metric_for_best_model or (metric if can_keep_best or follows_metric else None)
    greater = "loss" not in name if name and args.greater_is_better is None else args.greater_is_better
    scheduling: Any = copy.deepcopy(args.lr_scheduler_kwargs)
    if follows_metric:
        scheduling = {"mode": "max" if greater else "min", **(scheduling or {})}
    return Cadence(evaluation, eval_steps, saving, save_steps, keeps_best, name, greater, scheduling)


def _intervals(args: MultiLossArguments, steps_per_epoch: int) -> list[int]:
    """The steps between evaluations, and between checkpoints."""
    total = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)
    whole_epochs = steps_per_epoch * max(1, math.ceil(total / steps_per_epoch / EVALUATIONS_PER_RUN))
    interval = args.eval_steps or args.save_steps or min(whole_epochs, MOST_STEPS_BETWEEN_CHECKPOINTS)
    # Trainer reads a number below 1 as a share of the run.
    return [
        math.ceil(steps * total if steps < 1 else steps) for steps in (interval, args.save_steps or interval)
    ]
