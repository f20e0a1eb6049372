"""Projections that never score an image on which they were fitted, since they would score it too well."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from hf_multiloss.fitting.projections import Analysis, Pairs
from hf_multiloss.fitting.states import FOLDS, Affine, can_be_fitted

IMAGE_RIDGE, TEXT_RIDGE = 1.0, 0.5  # fixed, so that no held-out pair has a say in them
WIDTH = 256


class CrossedProjections(NamedTuple):
    """A pair of projections for each fold, fitted on the other folds. An image's key tells its fold."""

    image_weights: Tensor  # (folds, WIDTH, the states' width)
    image_biases: Tensor
    text_weights: Tensor
    text_biases: Tensor

    @classmethod
    def of(cls, pairs: Pairs, image_keys: Tensor) -> Self:
        folds = [_solve(pairs.among(image_keys % FOLDS != fold)) for fold in range(FOLDS)]
        return cls(*map(torch.stack, zip(*((*images, *texts) for images, texts in folds), strict=True)))

    def cosines(self, images: Tensor, texts: Tensor, image_keys: Tensor) -> Tensor:
        """(rows,) of each row's image and text, from their states. Short embeddings count for less.

        With few distinct texts the embeddings have few directions, and a plain cosine would be mostly a sign.
        """
        found = torch.zeros(len(image_keys), dtype=torch.float64)
        for fold, weights in enumerate(zip(*self, strict=True)):
            rows = image_keys % FOLDS == fold
            sides = Affine(*weights[:2])(images[rows].double()), Affine(*weights[2:])(texts[rows].double())
            found[rows] = torch.linalg.vecdot(
                *(one / (1 + one.square().sum(1, True)).sqrt() for one in sides)
            )
        return found


def _solve(pairs: Pairs) -> tuple[Affine, ...]:
    """States that do not differ get projections of zeros, and so cosines of 0."""
    if len(pairs.images) > 1 and can_be_fitted(pairs.images) and can_be_fitted(pairs.texts):
        layers = zip(Analysis(pairs).layers(IMAGE_RIDGE, TEXT_RIDGE, WIDTH), pairs[:2], strict=True)
        return tuple(
            one.scaled(1 / one(states).norm(dim=1).mean().clamp(min=1e-12)) for one, states in layers
        )
    return tuple(Affine(one.new_zeros(WIDTH, one.shape[1]), one.new_zeros(WIDTH)) for one in pairs[:2])
