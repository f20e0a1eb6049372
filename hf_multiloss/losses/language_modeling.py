"""Language-modelling loss (LM)."""

import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.objective.features import Features
from hf_multiloss.objective.loss import Loss, check_share


class LanguageModelingLoss(Loss):
    """Next-token cross-entropy of the captions given their image: the mean over the step's target tokens."""

    parts = frozenset({"text_decoder"})

    def __init__(self, weight: float = 1.0, label_smoothing: float = 0.1) -> None:
        super().__init__(weight)
        self.label_smoothing = check_share("The language-modelling loss's label smoothing", label_smoothing)

    def forward(self, features: Features) -> Tensor:
        logits, targets = features.next_tokens
        total = F.cross_entropy(
            logits.float(), targets, reduction="sum", label_smoothing=self.label_smoothing
        )
        return features.mean(total, over="tokens")
