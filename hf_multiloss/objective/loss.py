"""The base of all losses."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from hf_multiloss.common.errors import InputError
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.towers import Towers

EMBEDDING_PARTS = frozenset({"text_encoder", "vision_proj", "text_proj"})


class Loss(nn.Module):
    """A weighted term of the objective. A subclass defines `forward(features)`.

    By default `forward` returns this micro-batch's part of the step's loss, which `features.mean` gives.

    Attributes:
        parts: The model's children that it needs. Missing ones are built when it is attached.
        whole_step: Set it to compare pairs across the step. `forward` then reads `step_image_embeds` and
            `step_text_embeds`, and returns the loss of the whole step.
        run_state: Tensors that belong to the run, not the model. Checkpoints hold them, and the final model
            does not. They must be the same in every process.
    """

    parts: ClassVar[frozenset[str]] = EMBEDDING_PARTS
    whole_step: bool = False

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight
        self.run_state: dict[str, Tensor] = {}

    def forward(self, features: Features) -> Tensor:
        raise NotImplementedError

    def set_up(self, embedding_width: int, records: Iterable[Mapping[str, Any]]) -> None:
        """Called when it is attached: the place for parameters whose shape depends on the model or the data.

        `records` are the training records, perhaps without their images. Without a trainer there are none.
        """

    def start_step(self, model: Towers) -> None:
        """Called once before each training step, in every process."""

    def rows_for_step(self, features: Features) -> dict[str, Tensor]:
        """(texts, any) tensors of a micro-batch, which `features.step_tables` then has for the whole step.

        For a loss with `whole_step`. They carry no gradient.
        """
        return {}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Takes up what a checkpoint holds under this loss's name, where names and shapes agree."""
        shapes = {name: value.shape for name, value in self.state_dict().items()}
        fitting = {name: value for name, value in saved.items() if shapes.get(name) == value.shape}
        self.load_state_dict(fitting, strict=False)


def check_weights(weights: Mapping[str, float]) -> None:
    for name, weight in weights.items():
        if not 0 <= weight < math.inf:
            raise InputError(f'The loss "{name}" has weight {weight}. Give a positive number, or 0 for off.')
    if not any(weights.values()):
        raise InputError("Every loss has weight 0, so nothing would train. Give one a positive weight.")


def check_share(name: str, value: float) -> float:
    if not 0 <= value < 1:
        raise InputError(f"{name} is {value}. Give a value from 0 up to, but not including, 1.")
    return value
