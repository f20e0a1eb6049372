"""When a run evaluates and saves, which model it keeps, and how fast new heads are let in."""

import math
from collections.abc import Collection

from transformers import IntervalStrategy
from transformers.trainer_utils import SaveStrategy

from hf_multiloss.common.errors import InputError
from hf_multiloss.training.arguments.arguments import MultiLossArguments

EVALUATIONS_PER_RUN = 5
MOST_STEPS_BETWEEN_CHECKPOINTS = 2000


def plan_checkpoints(args: MultiLossArguments, steps_per_epoch: int, metric: str | None) -> None:
    """Fills in what the user left open, so that every evaluated model is also saved and can be the best.

    `metric` chooses the best model unless the user names another. It is None without evaluation data.
    """
    with args.filling_in_schedule() as asked:
        total = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch)
        _plan_intervals(args, asked, steps_per_epoch, total, can_evaluate=metric is not None)
        _plan_best_model(args, asked, metric)


def check_metric(args: MultiLossArguments, known: Collection[str]) -> None:
    name = args.metric_for_best_model
    if name is not None and name.removeprefix("eval_") not in known:
        raise InputError(
            f'--metric_for_best_model: no metric is called "{name}". Choose from {", ".join(known)}.'
        )


def _plan_intervals(
    args: MultiLossArguments, asked: dict, steps_per_epoch: int, total: int, can_evaluate: bool
) -> None:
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


def _plan_best_model(args: MultiLossArguments, asked: dict, metric: str | None) -> None:
    evaluates = args.eval_strategy != "no"
    in_time = args.save_strategy == args.eval_strategy and (
        args.eval_strategy == "epoch" or (args.eval_steps or 0) % (args.save_steps or 1) == 0
    )
    can_keep_best = evaluates and (in_time or args.save_strategy == "best")
    advice = "needs a checkpoint at every evaluation: the same strategy and steps for evaluating and saving"
    if asked["load_best_model_at_end"] and not can_keep_best:
        raise InputError(f"--load_best_model_at_end {advice}, and evaluation data.")
    if evaluates and not can_keep_best and args.save_strategy != "no":
        args.say(f"This run ends with its last model. Keeping the best {advice}.")
    args.load_best_model_at_end = can_keep_best and asked["load_best_model_at_end"] is not False

    follows_metric = args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
    default = metric if can_keep_best or follows_metric else None
    args.metric_for_best_model = name = asked["metric_for_best_model"] or default
    if name is not None and asked["greater_is_better"] is None:
        args.greater_is_better = "loss" not in name
    if follows_metric:
        mode = {"mode": "max" if args.greater_is_better else "min"}
        args.lr_scheduler_kwargs = mode | dict(args.lr_scheduler_kwargs or {})  # type: ignore[arg-type]
