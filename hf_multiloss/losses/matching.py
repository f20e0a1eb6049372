"""Image-text matching loss (ITM)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.losses.similarity import SimilarityLoss
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.loss import Loss, check_share


class MatchingLoss(Loss):
    """Tells matching pairs from hard negatives, as in BLIP (Li et al. 2022).

    Each pair gives up to three rows: itself, its image with a negative text, and its text with a negative
    image. Negatives come from the whole step, in proportion to the softmax of the contrastive or sigmoid
    loss's similarities, or uniformly when both are off. The loss is the mean over the step's rows.
    """

    parts = frozenset({"text_encoder", "itm_head"})

    def __init__(self, weight: float = 1.0, label_smoothing: float = 0.0) -> None:
        super().__init__(weight)
        self.label_smoothing = check_share("The matching loss's label smoothing", label_smoothing)

    def forward(self, features: Features) -> Tensor:
        images, texts = self.draw_rows(features)
        logits, rows = features.matches(images, texts)
        labels = features.step.positives[images[rows], texts[rows]].long().to(features.device)
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.label_smoothing)
        features.log("accuracy", features.mean(logits.argmax(1) == labels, over=len(images)))
        return features.mean(losses, over=len(images))

    @torch.no_grad()
    def draw_rows(self, features: Features) -> tuple[Tensor, Tensor]:
        """For each of the step's rows, the pair that gives its image and the pair that gives its text."""
        positives = features.step.positives.to(features.device)
        contrastive = [loss for loss in features.losses.values() if isinstance(loss, SimilarityLoss)]
        logits = contrastive[0].similarities(features) if contrastive else torch.zeros_like(positives).float()
        generator = features.generator("negatives")
        images, negative_texts = draw_negatives(logits, positives, generator)
        texts, negative_images = draw_negatives(logits.T, positives.T, generator)
        pairs = torch.arange(len(positives))
        return torch.cat([pairs, images, negative_images]), torch.cat([pairs, negative_texts, texts])


def draw_negatives(logits: Tensor, positives: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The rows that have a negative, and for each a column drawn from the softmax over its negatives.

    Only one random number for each row comes from the CPU, and only the results go back to it.
    """
    # Masked before the softmax, or a peaked positive leaves the negatives no probability at all.
    # An fp16 overflow must reach the gradient scaler, which skips the step, and not stop the draw.
    edges = logits.nan_to_num(0.0, 0.0, 0.0).masked_fill_(positives, -torch.inf).softmax(1).cumsum(1)
    shares = 1 - torch.rand(len(edges), 1, generator=generator)  # above 0, which a leading positive has
    columns = torch.searchsorted(edges.contiguous(), shares.to(edges) * edges[:, -1:])
    rows = (~positives).any(1).cpu().nonzero().squeeze(1)
    return rows, columns.cpu()[rows, 0]
