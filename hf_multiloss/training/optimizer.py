"""Which weights get which learning rate and decay."""

from typing import Any

from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.training.arguments import MultiLossArguments


def parameter_groups(model: MultiLossBlip, args: MultiLossArguments) -> list[dict[str, Any]]:
    """Pretrained weights first, since Trainer logs the first group's rate. Only matrices decay."""
    new = set(model.new_parameters())
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {
            "params": [
                weight for weight in trained if (weight in new, weight.ndim > 1) == (is_new, is_matrix)
            ],
            "lr": args.head_learning_rate if is_new else args.learning_rate,
            "weight_decay": args.weight_decay if is_matrix else 0.0,
        }
        for is_new in (False, True)
        for is_matrix in (True, False)
    ]
    return [group for group in groups if group["params"]]
