"""Image-text contrastive loss (ITC)."""

import math
from collections.abc import Mapping
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_multiloss.data.errors import InputError
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.gradients import with_gradient_of
from hf_multiloss.objective.loss import Loss, check_share

Direction = Literal["both", "image_to_text", "text_to_image"]

DEFAULT_TEMPERATURE = 0.07
LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.001, 0.5


class Temperature(nn.Module):
    """A module of its own, since ZeRO-3 gathers a parameter only while its module runs, and ITM reads it."""

    log: Tensor  # so that an optimizer step changes the temperature by a share, and never past zero

    def __init__(self, start: float, learned: bool) -> None:
        super().__init__()
        if learned:
            self.log = nn.Parameter(torch.tensor(math.log(start)))
        else:
            self.register_buffer("log", torch.tensor(math.log(start)))

    def forward(self) -> Tensor:
        value = self.log.float()
        if isinstance(self.log, nn.Parameter):
            # Not in place, which ZeRO loses. The gradient passes, or it could never leave a bound.
            bounded = value.clamp(math.log(LOWEST_TEMPERATURE), math.log(HIGHEST_TEMPERATURE))
            value = with_gradient_of(bounded, value)
        return value.exp()


class ContrastiveLoss(Loss):
    """InfoNCE over all pairs of the step, as in BLIP (Li et al. 2022). Positives share the target equally.

    Args:
        temperature: By default the checkpoint's, or 0.07 if it has none.
        learn_temperature: Train it, within 0.001 and 0.5.
        label_smoothing: The share of the target that is spread over all pairs.
        direction: Rank texts for each image, images for each text, or take the mean of both.
    """

    whole_step = True

    def __init__(
        self,
        weight: float = 1.0,
        temperature: float | None = None,
        learn_temperature: bool = True,
        label_smoothing: float = 0.0,
        direction: Direction = "both",
    ) -> None:
        super().__init__(weight)
        if direction not in get_args(Direction):
            raise InputError(f'The direction "{direction}" is unknown. Choose from {get_args(Direction)}.')
        highest = HIGHEST_TEMPERATURE if learn_temperature else math.inf
        if temperature is not None and not LOWEST_TEMPERATURE <= temperature <= highest:
            raise InputError(
                f"The temperature is {temperature}. It must be at least {LOWEST_TEMPERATURE}, "
                f"and at most {HIGHEST_TEMPERATURE} when it is learned."
            )
        self.direction = direction
        self.label_smoothing = check_share("The contrastive loss's label smoothing", label_smoothing)
        self._temperature_was_given = temperature is not None
        self.temperature = Temperature(temperature or DEFAULT_TEMPERATURE, learn_temperature)

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        if not self._temperature_was_given:
            super().restore(saved)

    def similarities(self, features: Features) -> Tensor:
        """(pairs, pairs): pair i's image against pair j's text, divided by the temperature."""
        images, texts = features.step_image_embeds, features.step_text_embeds
        # fp32: similarities near 1 round together in half precision.
        with torch.autocast(features.device.type, enabled=False):
            return images @ texts.T / self.temperature()

    def forward(self, features: Features) -> Tensor:
        logits = self.similarities(features)
        positives = features.step.positives.to(features.device)
        terms = []
        if self.direction != "text_to_image":
            terms.append(self._info_nce(logits, positives))
        if self.direction != "image_to_text":
            terms.append(self._info_nce(logits.T, positives.T))
        return torch.stack(terms).mean()

    def _info_nce(self, logits: Tensor, positives: Tensor) -> Tensor:
        targets = positives / positives.sum(1, keepdim=True)
        return F.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)
