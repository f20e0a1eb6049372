"""One score for each pair, in standard deviations above the mean of shuffled pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_multiloss.auditing.evidence import Evidence
from hf_multiloss.common.staging import staged
from hf_multiloss.fitting.crossing import CrossedProjections
from hf_multiloss.fitting.projections import Pairs

LEAST_SPREAD = 1e-4  # below it, a measure is the same for all pairs but for rounding
RIDGE = 0.1


class Judge(NamedTuple):
    """It weighs two measures: the decoder's lift, and the cosine of projections fitted on the data.

    The lift is the better one on everyday photographs, and the cosine on images that are new to the model.
    """

    projections: CrossedProjections
    weights: Tensor  # (2,)
    offset: Tensor

    @classmethod
    def of(cls, sample: Sequence[Evidence]) -> Self:
        """The weights are Fisher's discriminant between the data's pairs and shuffled ones."""
        projections = CrossedProjections.of(_pairs(sample), torch.cat([one.image_keys for one in sample]))
        given, shuffled = torch.cat([_measures(projections, one) for one in sample]).unbind(1)
        are_strangers = ~torch.cat([one.fits_next for one in sample])
        shuffled = shuffled[are_strangers] if are_strangers.sum() > 1 else shuffled
        spread = shuffled.std(0).clamp(min=LEAST_SPREAD)
        correlations = (shuffled / spread).T.cov() + RIDGE * torch.eye(2)
        weights = torch.linalg.solve(correlations, (given.mean(0) - shuffled.mean(0)) / spread).clamp(min=0)
        weights = (weights if weights.any() else 1) * (spread > LEAST_SPREAD) / spread
        weights /= (shuffled @ weights).std().clamp(min=LEAST_SPREAD)
        return cls(projections, weights, -(shuffled @ weights).mean())

    def scores(self, evidence: Evidence) -> Tensor:
        """(texts, 2): with its own image, and with the next. That is NaN if it has the text too."""
        scores = _measures(self.projections, evidence) @ self.weights + self.offset
        scores[evidence.fits_next, 1] = torch.nan
        return scores

    def save(self, file: Path) -> None:
        with staged(file.parent) as stage:
            tensors = self.projections._asdict() | {"weights": self.weights, "offset": self.offset}
            save_file(tensors, stage / file.name)

    @classmethod
    def load(cls, file: Path) -> Self:
        saved = load_file(file)
        weights, offset = saved.pop("weights"), saved.pop("offset")
        return cls(CrossedProjections(**saved), weights, offset)


def _pairs(sample: Sequence[Evidence]) -> Pairs:
    images = torch.cat([one.image_states for one in sample]).double()
    texts = torch.cat([one.text_states for one in sample]).double()
    rows = torch.repeat_interleave(torch.cat([one.image_of_text.bincount() for one in sample]))
    return Pairs(images, texts, rows, rows == torch.arange(len(images))[:, None])


def _measures(projections: CrossedProjections, evidence: Evidence) -> Tensor:
    """(texts, 2, 2): with its own image and with the next, the lift and the cosine."""
    cosines = [
        projections.cosines(evidence.image_states[rows], evidence.text_states, evidence.image_keys[rows])
        for rows in (evidence.image_of_text, evidence.next_of_text)
    ]
    return torch.stack([evidence.lifts.double(), torch.stack(cosines, 1)], 2)
