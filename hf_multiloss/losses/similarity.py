"""What the losses on image-text similarities share."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hf_multiloss.common.errors import InputError
from hf_multiloss.objective.autograd import with_gradient_of
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.loss import Loss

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


class SimilarityLoss(Loss):
    """Compares all images and texts of the step. The matching loss draws its negatives from the first one."""

    whole_step = True
    default_temperature = 0.07

    def __init__(self, weight: float, temperature: float | None, learn_temperature: bool) -> None:
        super().__init__(weight)
        highest = HIGHEST_TEMPERATURE if learn_temperature else math.inf
        if temperature is not None and not LOWEST_TEMPERATURE <= temperature <= highest:
            raise InputError(
                f"The temperature is {temperature}. It must be at least {LOWEST_TEMPERATURE}, "
                f"and at most {HIGHEST_TEMPERATURE} when it is learned."
            )
        self._temperature_was_given = temperature is not None
        self.temperature = Temperature(temperature or self.default_temperature, learn_temperature)

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        overruled = {"temperature.log"} if self._temperature_was_given else set()
        super().restore({name: value for name, value in saved.items() if name not in overruled})

    def similarities(self, features: Features) -> Tensor:
        """(pairs, pairs): pair i's image against pair j's text, divided by the temperature."""
        images, texts = features.step_image_embeds, features.step_text_embeds
        # fp32: similarities near 1 round together in half precision.
        with torch.autocast(images.device.type, enabled=False):
            return images @ texts.T / self.temperature()


def saved_temperature(loss_state: Mapping[str, Tensor]) -> float:
    """That of the first such loss that a model holds, or BLIP's."""
    logs = [float(value) for name, value in loss_state.items() if name.endswith(".temperature.log")]
    return max(math.exp(logs[0]), LOWEST_TEMPERATURE) if logs else SimilarityLoss.default_temperature
