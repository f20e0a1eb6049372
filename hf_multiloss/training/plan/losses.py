"""A run's losses: a preset with its options and additions, or the user's own, weighed by the flags."""

import inspect
import json
import pkgutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import hf_multiloss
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

EXAMPLE = "losses: {itc: {temperature: 0.05}, mine: {class: my_module.MyLoss, weight: 0.2}}"

ITC_FLAGS = ("direction", "label_smoothing", "momentum", "queue_size", "alpha", "alpha_warmup_steps")
PRESET_FLAGS = (
    "losses",
    "temperature",
    "learn_temperature",
    "label_smoothing_factor",
    *(f"itc_{one}" for one in ITC_FLAGS),
)


def choose_losses(
    losses: str | Task | Mapping[str, Loss], args: Any
) -> tuple[dict[str, Loss], dict[str, float]]:
    """A preset's losses with the options in `args`, or those given, and any weights from the flag."""
    preset = task_called(losses) if isinstance(losses, str | Task) else None
    for name in () if preset else PRESET_FLAGS:
        if getattr(args, name) != getattr(type(args), name):
            raise InputError(f"--{name} sets a preset's options. Give them to your own losses directly.")
    chosen = _preset(preset, args) if preset else dict(losses)  # type: ignore[arg-type]
    if args.loss_weights is None:
        return chosen, {}
    weights = parse_weights(args.loss_weights)
    if unknown := [name for name in weights if name not in chosen]:
        if preset and not preset.stock_class and {"itm", "lm"} & set(unknown):
            raise InputError(f"--loss_weights: {NO_FUSION}")
        raise InputError(
            f'--loss_weights: no loss is called "{unknown[0]}". Choose from {", ".join(chosen)}.'
        )
    return chosen, dict.fromkeys(chosen, 0.0) | weights


def compared_texts(losses: str | Mapping[str, Loss] | None, args: Any) -> int:
    """How many of an image's texts a step compares, or 0 for all, as a loss of the user's own expects."""
    if args.compared_texts_per_image is not None:
        return args.compared_texts_per_image
    is_own = isinstance(losses, Mapping) or any("class" in one for one in read_options(args.losses).values())
    return 0 if is_own else 1


def _preset(task: Task, args: Any) -> dict[str, Loss]:
    temperature = _given({flag: getattr(args, flag) for flag in ("temperature", "learn_temperature")})
    contrast = temperature | _given({flag: getattr(args, f"itc_{flag}") for flag in ITC_FLAGS})
    contrast["recentre_queue"] = True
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


def read_options(given: Any) -> dict[str, dict[str, Any]]:
    """Each loss's options by its name, from a mapping or its JSON text."""
    with suppress(ValueError):
        given = json.loads(given) if isinstance(given, str) else given or {}
    if not isinstance(given, Mapping) or not all(isinstance(one, Mapping) for one in given.values()):
        raise InputError(f"--losses must give each loss's options by name. In YAML: {EXAMPLE}")
    return {name: dict(options) for name, options in given.items()}


def make_loss(name: str, kind: type[Loss] | None, options: Mapping[str, Any]) -> Loss:
    """`options` may name another class under `class`."""
    options = {key: _as_number(value) for key, value in options.items()}
    if "class" in options:
        kind = _find_class(name, str(options.pop("class")))
    if kind is None:
        raise InputError(f'The preset has no loss called "{name}". To add it, name its class: {EXAMPLE}')
    try:
        if "weight" in options:
            options["weight"] = float(options["weight"])
        return kind(**options)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        known = ", ".join(inspect.signature(kind).parameters)
        raise InputError(
            f'The loss "{name}" cannot take {options} ({error}). Its options are {known}.'
        ) from error


def _as_number(value: Any) -> Any:
    """YAML reads 1e-3 as text."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    return value


def _find_class(name: str, path: str) -> type[Loss]:
    sys.path.append("")  # a launched script has only its own folder there
    try:
        kind = pkgutil.resolve_name(path if "." in path else f"{hf_multiloss.__name__}:{path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f'The loss "{name}": cannot import "{path}" ({error}). Write module.Class, with module.py in the '
            "current folder or installed."
        ) from error
    finally:
        sys.path.pop()
    if not (isinstance(kind, type) and issubclass(kind, Loss)):
        raise InputError(f'The loss "{name}": "{path}" is not a subclass of Loss.')
    return kind
