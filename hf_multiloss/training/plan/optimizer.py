"""Which weights get which learning rate and decay."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hf_multiloss.common.errors import InputError
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.hardware.model_handle import ModelHandle

LORA_LEARNING_RATE = 5e-4
SLOWDOWN = 10  # at the full rate, the encoder's first steps undo a solved head


class Rates(NamedTuple):
    learning_rate: float
    encoder_learning_rate: float
    vision_learning_rate: float
    head_learning_rate: float
    weight_decay: float


def choose_rates(model: ModelHandle, args: MultiLossArguments, options: Mapping[str, Any]) -> Rates:
    """The vision tower follows a rate that is given. The trainer's `options` may hold an optimizer."""
    if (optimizer := options.get("optimizers", [None])[0]) is not None:
        first = optimizer.param_groups[0]
        rate = float(first.get("initial_lr", first["lr"]))
        return Rates(rate, rate, rate, rate, first.get("weight_decay", 0.0))
    own: Any = (options.get("optimizer_cls_and_kwargs") or (None, {}))[1]
    for name, flag in (("lr", "learning_rate"), ("weight_decay", "weight_decay")):
        if name in own and getattr(args, flag) not in (own[name], getattr(type(args), flag)):
            raise InputError(
                f"{flag} is {getattr(args, flag)}, but the optimizer's {name} is {own[name]}. Give one."
            )
    rate = own.get("lr", args.learning_rate)
    # A rate is meant for the encoder too if it is the optimizer's own, or new heads are all that trains.
    is_for_encoder = "lr" in own or (rate is not None and not model.plain.has_steering_loss())
    is_slowed = args.head_warmup_steps is None and not is_for_encoder
    rate = LORA_LEARNING_RATE if rate is None and model.has_adapter else rate
    text, vision = model.plain.task.learning_rates if rate is None else (rate, rate)
    vision = vision if args.vision_learning_rate is None else args.vision_learning_rate
    encoder = text / (SLOWDOWN if is_slowed and model.plain.encoder_behind_new_heads() else 1)
    encoder = encoder if args.encoder_learning_rate is None else args.encoder_learning_rate
    return Rates(text, encoder, vision, args.head_learning_rate, own.get("weight_decay", args.weight_decay))


def describe_own_optimizer(options: Mapping[str, Any]) -> str | None:
    """For resuming, since a checkpoint's state would overrule other settings."""
    if (optimizer := options.get("optimizers", [None])[0]) is not None:
        kind, groups = type(optimizer), optimizer.param_groups
    elif given := options.get("optimizer_cls_and_kwargs"):
        kind, groups = given[0], [given[1]]
    else:
        return None
    groups = [{**one, "lr": one.get("initial_lr", one.get("lr"))} for one in groups]
    plain = [
        {name: value for name, value in one.items() if isinstance(value, float | tuple)} for one in groups
    ]
    return f"{getattr(kind, '__name__', '')} {plain}"


def parameter_groups(model: MultiLossModel, args: MultiLossArguments) -> list[dict[str, Any]]:
    """The text towers come first, since Trainer logs the first group's rate. Only matrices decay."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    vision, new = set(model.vision_model.parameters()), set(model.new_parameters())
    slowed = model.encoder_behind_new_heads() if args.encoder_learning_rate != args.learning_rate else set()
    texts = [(set(trained) - vision - new - slowed, args.learning_rate), (slowed, args.encoder_learning_rate)]
    rates = [
        *(texts if model.has_steering_loss() else reversed(texts)),
        (vision, args.vision_learning_rate),
        (new, args.head_learning_rate),
    ]
    # Plain AdamW skips a weight without a gradient, but under ZeRO it gets zeros and would decay.
    decaying = {weight for weight in trained if weight.ndim > 1} - model.idle_parameters()
    groups = [
        {"params": [weight for weight in trained if weight in members], "lr": rate, "weight_decay": decay}
        for weights, rate in rates
        for members, decay in ((weights & decaying, args.weight_decay), (weights - decaying, 0.0))
    ]
    return [group for group in groups if group["params"]]


def check_optimizer(model: Any, optimizer: Any) -> None:
    if optimizer is not None:
        held = {weight for group in optimizer.param_groups for weight in group["params"]}
        if lacking := [
            name for name, one in model.named_parameters() if one.requires_grad and one not in held
        ]:
            raise InputError(
                f"The optimizer lacks {len(lacking)} weights that should train, such as {lacking[0]}. Pass "
                "optimizer_cls_and_kwargs instead, or call model.set_losses(...) before making the optimizer."
            )
