"""Solves for a head that tells classes apart, such as match and no match, by ridge regression."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.fitting.states import LEAST_GAIN, Affine, Axes, held_out_images

RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
SCALES = torch.logspace(0, 1.5, 31, dtype=torch.float64)  # from the regression's outputs to logits


def solve_classes(states: Tensor, labels: Tensor, image_of_row: Tensor, classes: int) -> Affine | None:
    """With the ridge and the scale at which cross-entropy is lowest on images that were held out.

    `states` is (rows, width), in fp64. A class that no row has gets the logit 0. None if guessing by the
    classes' shares does as well: such a head is next to zero, and would pass the towers no gradient.
    """
    present, labels = labels.unique(return_inverse=True)
    targets = F.one_hot(labels).double()
    losses = torch.zeros(len(RIDGES), len(SCALES), dtype=torch.float64)
    guessing = 0.0
    for held_out in held_out_images(int(image_of_row.max()) + 1):
        unseen = held_out[image_of_row]
        guessing -= float(targets.mean(0).log()[labels[unseen]].mean())
        axes = Axes.of(states[~unseen])
        for row, ridge in enumerate(RIDGES):
            outputs = _regress(axes, targets[~unseen], ridge)(states[unseen])
            losses[row] += torch.stack([F.cross_entropy(one * outputs, labels[unseen]) for one in SCALES])
    if not losses.min() < (1 - LEAST_GAIN) * guessing:
        return None
    row, column = divmod(int(losses.round(decimals=4).argmin()), len(SCALES))
    solved = _regress(Axes.of(states), targets, RIDGES[row]).scaled(SCALES[column])
    return Affine(*(part.new_zeros(classes, *part.shape[1:]).index_copy(0, present, part) for part in solved))


def _regress(axes: Axes, targets: Tensor, ridge: float) -> Affine:
    layer = axes.layer(axes.coordinates.T @ targets / len(targets) / axes.damped(ridge)[:, None])
    return layer._replace(bias=layer.bias + targets.mean(0))
