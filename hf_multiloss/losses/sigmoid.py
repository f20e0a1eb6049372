"""Sigmoid loss (SigLIP)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_multiloss.common.transfers import upload
from hf_multiloss.losses.similarity import SimilarityLoss
from hf_multiloss.objective.features import Features


class SigmoidLoss(SimilarityLoss):
    """Match or no match for every image and text of the step, summed and divided by the number of pairs.

    The temperature starts at 0.1 and the learned bias at -10, as in Zhai et al. (2023), or both where the
    checkpoint left them.
    """

    default_temperature = 0.1

    def __init__(
        self, weight: float = 1.0, temperature: float | None = None, learn_temperature: bool = True
    ) -> None:
        super().__init__(weight, temperature, learn_temperature)
        self.bias = nn.Parameter(torch.tensor(-10.0))

    def forward(self, features: Features) -> Tensor:
        logits = self.similarities(features) + self.bias
        positives = upload(features.step.positives, features.device)
        return -F.logsigmoid(logits.where(positives, -logits)).sum() / len(logits)
