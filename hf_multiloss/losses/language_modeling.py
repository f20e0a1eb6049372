"""Language-modelling loss (LM)."""

from torch import Tensor

from hf_multiloss.losses.cross_entropy import token_losses
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.loss import Loss, check_share


class LanguageModelingLoss(Loss):
    """Next-token cross-entropy, as in BLIP (Li et al. 2022).

    For captions it is the mean over the step's target tokens. For questions it is summed over each answer's
    tokens, weighted by answer, and averaged over the step's questions.
    """

    parts = frozenset({"text_decoder"})

    def __init__(self, weight: float = 1.0, label_smoothing: float = 0.1) -> None:
        super().__init__(weight)
        self.label_smoothing = check_share("The language-modelling loss's label smoothing", label_smoothing)

    def forward(self, features: Features) -> Tensor:
        logits, targets, weights = features.next_tokens
        losses = token_losses(logits, targets, self.label_smoothing)
        if weights is None:
            return features.mean(losses, over="tokens")
        return features.mean(weights * losses, over="texts")
