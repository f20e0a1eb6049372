"""Image-text matching loss (ITM)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.common.transfers import upload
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
        labels = upload(features.step.positives[images[rows], texts[rows]].long(), features.device)
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.label_smoothing)
        features.log("accuracy", features.mean(logits.argmax(1) == labels, over=len(images)))
        return features.mean(losses, over=len(images))

    @torch.no_grad()
    def draw_rows(self, features: Features) -> tuple[Tensor, Tensor]:
        """For each of the step's rows, the pair that gives its image and the pair that gives its text."""
        positives = features.step.positives
        contrastive = [loss for loss in features.losses.values() if isinstance(loss, SimilarityLoss)]
        logits = contrastive[0].similarities(features) if contrastive else torch.zeros(positives.shape)
        # Both directions in one table, so that the host waits for the device once.
        both = torch.cat([logits, logits.T]), torch.cat([positives, positives.T])
        rows, negatives = draw_negatives(*both, features.generator("negatives"))
        pairs, of_images = torch.arange(len(positives)), rows < len(positives)
        images, texts = rows[of_images], rows[~of_images] - len(pairs)
        negative_texts, negative_images = negatives[of_images], negatives[~of_images]
        return torch.cat([pairs, images, negative_images]), torch.cat([pairs, negative_texts, texts])


def draw_negatives(logits: Tensor, positives: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The rows that have a negative, and for each a column drawn from the softmax over its negatives.

    `positives` and the results are on the host.
    """
    # Masked before the softmax, or a peaked positive leaves the negatives no probability at all.
    # An fp16 overflow must reach the gradient scaler, which skips the step, and not stop the draw.
    scores = logits.nan_to_num(0.0, 0.0, 0.0).masked_fill_(upload(positives, logits.device), -torch.inf)
    edges = scores.softmax(1).cumsum(1)
    shares = 1 - torch.rand(len(edges), 1, generator=generator)  # above 0, which a leading positive has
    columns = torch.searchsorted(
        edges.contiguous(), upload(shares.to(edges.dtype), edges.device) * edges[:, -1:]
    )
    rows = (~positives).any(1).nonzero().squeeze(1)
    return rows, columns.cpu()[rows, 0]
