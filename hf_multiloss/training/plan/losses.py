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
from hf_multiloss.training.arguments.weight_syntax import parse_weights
from hf_multiloss.training.plan.loss_options import make_loss, read_options

# Those of weight 0 are there for --loss_weights to turn on.
PRESETS = {
    "caption": {"lm": 1.0, "itc": 0.5, "itm": 0.5, "sigmoid": 0.0},
    "vqa": {"lm": 0.3, "itc": 0.7, "itm": 1.0, "sigmoid": 0.0},
    "retrieval": {"itc": 1.0, "itm": 0.5, "sigmoid": 0.0, "lm": 0.0},
    "dual_encoder": {"contrastive": 0.5, "classification": 0.5, "sigmoid": 0.0},
}
DUAL_ENCODER_CONTRAST: dict[str, Any] = {
    "temperature": 0.1,
    "learn_temperature": False,
    "direction": "image_to_text",
}
ITC_FLAGS = ("direction", "label_smoothing", "momentum", "queue_size", "alpha", "alpha_warmup_steps")


class PresetLosses(dict[str, Loss]):
    """They have the options of the arguments already."""


def choose_losses(losses: str | Mapping[str, Loss], args: Any) -> Mapping[str, Loss]:
    """A preset's losses with the options in `args`, or those given. `args.loss_weights` reweighs both."""
    if args.losses and not isinstance(losses, str | PresetLosses):
        raise InputError(
            "The argument `losses` sets a preset's options. Give them to your own losses directly."
        )
    chosen = _preset(losses, args) if isinstance(losses, str) else copy(losses)
    if args.loss_weights is not None:
        weights = parse_weights(args.loss_weights)
        if unknown := [name for name in weights if name not in chosen]:
            if losses == "dual_encoder" and {"itm", "lm"} & set(unknown):
                raise InputError(f"--loss_weights: {NO_FUSION}")
            raise InputError(
                f'--loss_weights: no loss is called "{unknown[0]}". Choose from {", ".join(chosen)}.'
            )
        for name, loss in chosen.items():
            loss.weight = weights.get(name, 0.0)
    return chosen


def check_task(name: str) -> str:
    if name not in PRESETS:
        raise InputError(f'No preset or task is called "{name}". Choose from {", ".join(PRESETS)}.')
    return name


def _preset(name: str, args: Any) -> dict[str, Loss]:
    temperature = _given({flag: getattr(args, flag) for flag in ("temperature", "learn_temperature")})
    contrast = temperature | _given({flag: getattr(args, f"itc_{flag}") for flag in ITC_FLAGS})
    known: dict[str, tuple[Any, dict[str, Any]]] = {
        "lm": (LanguageModelingLoss, {"label_smoothing": args.label_smoothing_factor}),
        "itc": (ContrastiveLoss, contrast),
        "itm": (MatchingLoss, {}),
        "sigmoid": (SigmoidLoss, temperature),
        "contrastive": (ContrastiveLoss, DUAL_ENCODER_CONTRAST | contrast),
        "classification": (ClassificationLoss, {}),
    }
    weights, given = PRESETS[check_task(name)], read_options(args.losses)
    made = PresetLosses()
    for loss in weights | given:
        own = given.get(loss, {})
        kind, options = known[loss] if loss in weights and "class" not in own else (None, {})
        made[loss] = make_loss(
            loss, kind, options | _given({"weight": weights.get(loss) or (None if own else 0.0)}) | own
        )
    return made


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
