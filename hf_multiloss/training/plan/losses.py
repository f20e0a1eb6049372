"""Each task's set of losses, and the weights given on the command line."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.losses.classification import ClassificationLoss
from hf_multiloss.losses.contrastive import ContrastiveLoss
from hf_multiloss.losses.language_modeling import LanguageModelingLoss
from hf_multiloss.losses.matching import MatchingLoss
from hf_multiloss.losses.sigmoid import SigmoidLoss
from hf_multiloss.models.dual_encoder import NO_FUSION
from hf_multiloss.objective.loss import Loss
from hf_multiloss.tasks import Task, task_called
from hf_multiloss.training.arguments.weight_syntax import parse_weights
from hf_multiloss.training.plan.loss_options import make_loss, read_options

ITC_FLAGS = ("direction", "label_smoothing", "momentum", "queue_size", "alpha", "alpha_warmup_steps")


def choose_losses(losses: str | Task | Mapping[str, Loss], args: Any) -> dict[str, Loss]:
    """A preset's losses with the options in `args`, or those given. `args.loss_weights` reweighs both."""
    preset = task_called(losses) if isinstance(losses, str | Task) else None
    if args.losses and not preset:
        raise InputError(
            "The argument `losses` sets a preset's options. Give them to your own losses directly."
        )
    chosen = _preset(preset, args) if preset else dict(losses)  # type: ignore[arg-type]
    if args.loss_weights is None:
        return chosen
    weights = parse_weights(args.loss_weights)
    if unknown := [name for name in weights if name not in chosen]:
        if preset and not preset.stock_class and {"itm", "lm"} & set(unknown):
            raise InputError(f"--loss_weights: {NO_FUSION}")
        raise InputError(
            f'--loss_weights: no loss is called "{unknown[0]}". Choose from {", ".join(chosen)}.'
        )
    return {name: _reweighed(loss, weights.get(name, 0.0)) for name, loss in chosen.items()}


def _reweighed(loss: Loss, weight: float) -> Loss:
    """A copy that shares the user's parameters and run state, so that their loss keeps its weight."""
    if isinstance(loss, Loss) and loss.weight != weight:
        loss = copy(loss)
        loss.weight = weight
    return loss


def _preset(task: Task, args: Any) -> dict[str, Loss]:
    temperature = _given({flag: getattr(args, flag) for flag in ("temperature", "learn_temperature")})
    contrast = temperature | _given({flag: getattr(args, f"itc_{flag}") for flag in ITC_FLAGS})
    known: dict[str, tuple[Any, dict[str, Any]]] = {
        "lm": (LanguageModelingLoss, {"label_smoothing": args.label_smoothing_factor}),
        "itc": (ContrastiveLoss, contrast),
        "itm": (MatchingLoss, {}),
        "sigmoid": (SigmoidLoss, temperature),
        "contrastive": (ContrastiveLoss, {**task.contrast, **contrast}),
        "classification": (ClassificationLoss, {}),
    }
    weights, given = dict(task.weights), read_options(args.losses)
    made = {}
    for loss in weights | given:
        own = given.get(loss, {})
        kind, options = known[loss] if loss in weights and "class" not in own else (None, {})
        made[loss] = make_loss(
            loss, kind, options | _given({"weight": weights.get(loss) or (None if own else 0.0)}) | own
        )
    return made


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
