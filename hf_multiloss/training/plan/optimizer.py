"""Which weights get which learning rate and decay."""

from typing import Any

from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.training.arguments.arguments import MultiLossArguments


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
