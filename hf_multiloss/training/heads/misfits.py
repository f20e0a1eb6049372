"""The training pairs that fit worst, from the states on which the projections were last solved."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hf_multiloss.fitting.crossing import CrossedProjections
from hf_multiloss.fitting.projections import Pairs
from hf_multiloss.training.heads.sample import SeenImage, Text


class Misfit(NamedTuple):
    record: int
    text: Text
    cosine: float


def misfits(images: Sequence[SeenImage], pairs: Pairs) -> list[Misfit]:
    """Each image's worst text, the worst first. None of a stream, whose images cannot be looked up."""
    keys, rows = torch.tensor([one.key for one in images]), pairs.image_of_text
    cosines = iter(CrossedProjections.of(pairs, keys).cosines(pairs.images[rows], pairs.texts, keys[rows]))
    scored = ([Misfit(one.record, text, float(next(cosines))) for text in one.texts] for one in images)
    worst = (min(own, key=_cosine) for own in scored)
    return sorted((one for one in worst if one.record >= 0), key=_cosine)


def _cosine(misfit: Misfit) -> float:
    return misfit.cosine
