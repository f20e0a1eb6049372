"""What the solvers share: a tower's states in their principal axes, and rows to hold out."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

FOLDS = 4
FEWEST_IMAGES = 2 * FOLDS  # so that each fold has two to tell apart
ENOUGH_HELD_OUT = 200
LEAST_GAIN = 0.05  # over guessing, in a held-out loss. Below it, a fit has only learned its sample by heart
SMALLEST_VARIANCE = 1e-20  # a fold's states may all be the same


class Affine(NamedTuple):
    """The weights of a linear layer."""

    weight: Tensor  # (outputs, inputs)
    bias: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return states @ self.weight.T + self.bias

    def scaled(self, factor: float | Tensor) -> "Affine":
        return Affine(factor * self.weight, factor * self.bias)


class Axes(NamedTuple):
    """A tower's states have a large common mean and a few strong directions, which a head must look past."""

    mean: Tensor
    directions: Tensor  # (width, axes)
    variances: Tensor  # (axes,)
    coordinates: Tensor  # (rows, axes)

    @classmethod
    def of(cls, states: Tensor) -> Self:
        mean = states.mean(0)
        centred = states - mean
        variances, directions = torch.linalg.eigh(centred.T @ centred / len(states))
        spanned = slice(-len(states), None)
        directions = directions[:, spanned]
        return cls(mean, directions, variances[spanned].clamp(min=0), centred @ directions)

    def damped(self, ridge: float) -> Tensor:
        """The variances, each with `ridge` times their mean over the states' width added."""
        return self.variances + ridge * self.variances.sum() / len(self.mean) + SMALLEST_VARIANCE

    def layer(self, weights: Tensor) -> Affine:
        """The one that multiplies a state's coordinates by these (axes, outputs) weights."""
        weight = (self.directions @ weights).T
        return Affine(weight, -weight @ self.mean)


def held_out_images(count: int) -> Iterator[Tensor]:
    """(images,) masks of the folds. A large sample needs only the first."""
    for fold in range(FOLDS):
        if fold * count / FOLDS < ENOUGH_HELD_OUT:
            yield torch.arange(count) % FOLDS == fold


def can_be_fitted(states: Tensor) -> bool:
    """Whether they are finite, and differ by more than their rounding."""
    return bool(states.isfinite().all() and states.std(0).norm() > 1e-5 * states.mean(0).norm())
