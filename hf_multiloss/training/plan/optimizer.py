"""Which weights get which learning rate and decay."""

from typing import Any, NamedTuple

from hf_multiloss.common.errors import InputError
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.tasks import Task
from hf_multiloss.training.arguments import MultiLossArguments

LORA_LEARNING_RATE = 5e-4


class Rates(NamedTuple):
    learning_rate: float
    vision_learning_rate: float


def choose_rates(task: Task, args: MultiLossArguments, with_lora: bool) -> Rates:
    """The vision tower follows a rate that is given."""
    rate = LORA_LEARNING_RATE if args.learning_rate is None and with_lora else args.learning_rate
    text, vision = task.learning_rates if rate is None else (rate, rate)
    return Rates(text, vision if args.vision_learning_rate is None else args.vision_learning_rate)


def parameter_groups(model: MultiLossModel, args: MultiLossArguments) -> list[dict[str, Any]]:
    """The text towers come first, since Trainer logs the first group's rate. Only matrices decay."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    vision, new = set(model.vision_model.parameters()), set(model.new_parameters())
    rates = [
        (set(trained) - vision - new, args.learning_rate),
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
