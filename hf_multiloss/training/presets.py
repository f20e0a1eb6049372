"""Named sets of losses, and the weights given on the command line."""

from collections.abc import Mapping
from typing import Any

from hf_multiloss.data.errors import InputError
from hf_multiloss.losses.contrastive import ContrastiveLoss
from hf_multiloss.losses.language_modeling import LanguageModelingLoss
from hf_multiloss.losses.matching import MatchingLoss
from hf_multiloss.objective.loss import Loss, check_weights

PRESETS = {"caption": {"lm": 1.0, "itc": 0.5, "itm": 0.5}}


def parse_weights(text: str) -> dict[str, float]:
    weights = {}
    for entry in filter(str.strip, text.split(",")):
        name, _, number = (part.strip() for part in entry.partition("="))
        if name in weights:
            raise InputError(f'--loss_weights names "{name}" twice. Give each loss one weight.')
        try:
            weights[name] = float(number)
        except ValueError:
            raise InputError(f'--loss_weights: cannot read "{entry}". Write it as lm=1,itc=0.5.') from None
    check_weights(weights)
    return weights


def choose_losses(losses: str | Mapping[str, Loss], args: Any) -> dict[str, Loss]:
    """A preset's losses with the options in `args`, or those given. `args.loss_weights` reweighs both."""
    chosen = _preset(losses, args) if isinstance(losses, str) else dict(losses)
    if args.loss_weights is not None:
        weights = parse_weights(args.loss_weights)
        if unknown := [name for name in weights if name not in chosen]:
            raise InputError(
                f'--loss_weights: no loss is called "{unknown[0]}". Choose from {", ".join(chosen)}.'
            )
        for name, loss in chosen.items():
            loss.weight = weights.get(name, 0.0)
    return chosen


def _preset(name: str, args: Any) -> dict[str, Loss]:
    if name not in PRESETS:
        raise InputError(f'No preset is called "{name}". Choose from {", ".join(PRESETS)}.')
    weights = PRESETS[name]
    return {
        "lm": LanguageModelingLoss(weights["lm"], args.label_smoothing_factor),
        "itc": ContrastiveLoss(
            weights["itc"],
            args.temperature,
            args.learn_temperature,
            args.itc_label_smoothing,
            args.itc_direction,
        ),
        "itm": MatchingLoss(weights["itm"]),
    }
