"""Image classification loss."""

import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.ids import NO_LABEL
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.loss import Loss, check_share


class ClassificationLoss(Loss):
    """Cross-entropy of a linear head on the image's pooled features: the mean over the step's pairs.

    The trainer takes the classes from the records' labels. Without one, call `model.set_classes` first.
    In evaluation, an image whose label is not a class adds nothing.
    """

    parts = frozenset({"classifier"})

    def __init__(self, weight: float = 1.0, label_smoothing: float = 0.0) -> None:
        super().__init__(weight)
        self.label_smoothing = check_share("The classification loss's label smoothing", label_smoothing)

    def forward(self, features: Features) -> Tensor:
        if self.training and (features.labels_on_host == NO_LABEL).any():
            raise InputError('A training record has no "label", or one that is not among `model.classes`.')
        losses = F.cross_entropy(
            features.class_logits,
            features.labels,
            reduction="none",
            ignore_index=NO_LABEL,
            label_smoothing=self.label_smoothing,
        )
        return features.mean(losses[features.image_of_text])
