"""Solves for the two projections, by regularised canonical correlation analysis (Hotelling 1936)."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.fitting.states import LEAST_GAIN, Affine, Axes, can_be_fitted, held_out_images

IMAGE_RIDGES, TEXT_RIDGES = (0.3, 1.0, 3.0, 10.0), (0.1, 0.5)
TEMPERATURES = torch.logspace(-1.7, -0.31, 33, dtype=torch.float64)  # from 0.02 to just under 0.5
# Adam moves every weight by about its rate, and so an output by that times the state's L1 norm. A cosine
# ignores the outputs' size, so they are made this share of that norm: a step of 1e-3 moves them 2% at most.
OUTPUT_SIZE = 0.05


class Pairs(NamedTuple):
    """States in fp64. Pair i joins image `image_of_text[i]` with text i."""

    images: Tensor  # (distinct images, width)
    texts: Tensor  # (pairs, width)
    image_of_text: Tensor
    positives: Tensor  # (images, pairs)

    def cosines(self, images: Affine, texts: Affine) -> Tensor:
        """(images, pairs)."""
        return F.normalize(images(self.images)) @ F.normalize(texts(self.texts)).T

    def among(self, images: Tensor) -> "Pairs":
        texts = images[self.image_of_text]
        rows = (images.cumsum(0) - 1)[self.image_of_text[texts]]
        return Pairs(self.images[images], self.texts[texts], rows, self.positives[images][:, texts])


class Projections(NamedTuple):
    images: Affine
    texts: Affine
    temperature: float
    beats_guessing: bool  # on the images that were held out


def solve_projections(
    pairs: Pairs, width: int, seed: int, rival: Sequence[Affine] | None = None
) -> Projections | None:
    """With the ridges and the temperature at which InfoNCE is lowest on images that were held out.

    None if the states do not differ, or a `rival` pair of projections does better on those images.
    """
    if not (can_be_fitted(pairs.images) and can_be_fitted(pairs.texts)):
        return None
    ridges = list(product(IMAGE_RIDGES, TEXT_RIDGES))
    losses = torch.zeros(len(ridges), len(TEMPERATURES), dtype=torch.float64)
    guessing, of_rival = 0.0, torch.zeros_like(TEMPERATURES)
    for held_out in held_out_images(len(pairs.images)):
        analysis, unseen = Analysis(pairs.among(~held_out)), pairs.among(held_out)
        guessing += float(_info_nce(torch.zeros(unseen.positives.shape), unseen)[0])
        of_rival += _info_nce(unseen.cosines(*rival), unseen) if rival else torch.inf
        for row, ridge in enumerate(ridges):
            losses[row] += _info_nce(unseen.cosines(*analysis.layers(*ridge, width)), unseen)
    if of_rival.min() <= losses.min():
        return None
    row, column = divmod(int(losses.round(decimals=4).argmin()), len(TEMPERATURES))
    layers = _turned(*Analysis(pairs).layers(*ridges[row], width), seed)
    images, texts = map(_sized, layers, (pairs.images, pairs.texts))
    return Projections(
        images, texts, float(TEMPERATURES[column]), float(losses.min()) < (1 - LEAST_GAIN) * guessing
    )


class Analysis:
    """The part of the work that no ridge changes."""

    def __init__(self, pairs: Pairs) -> None:
        self._images, self._texts = Axes.of(pairs.images), Axes.of(pairs.texts)
        texts = self._texts.coordinates
        sums = texts.new_zeros(len(pairs.images), texts.shape[1]).index_add_(0, pairs.image_of_text, texts)
        means = sums / pairs.image_of_text.bincount()[:, None]  # each image counts once
        self._covariance = self._images.coordinates.T @ means / len(means)

    def layers(self, image_ridge: float, text_ridge: float, width: int) -> tuple[Affine, Affine]:
        """The best correlated directions, each scaled by its correlation."""
        images = self._images.damped(image_ridge).rsqrt()[:, None]
        texts = self._texts.damped(text_ridge).rsqrt()[:, None]
        whitened = images * self._covariance * texts.T
        squares, directions = (part[..., -width:] for part in torch.linalg.eigh(whitened.T @ whitened))
        sides = images * (whitened @ directions), texts * directions * squares.clamp(min=0).sqrt()
        for_images, for_texts = (F.pad(side, (0, width - side.shape[1])) for side in sides)
        return self._images.layer(for_images), self._texts.layer(for_texts)


def _info_nce(cosines: Tensor, pairs: Pairs) -> Tensor:
    """(temperatures,) summed over both directions. A query's positives count together, as recall's do."""
    losses = []
    for temperature in TEMPERATURES:
        scores = cosines / temperature
        right = scores.where(pairs.positives, -torch.inf)
        losses.append(sum((scores.logsumexp(way) - right.logsumexp(way)).mean() for way in (0, 1)))
    return torch.stack(losses)  # type: ignore[arg-type]


def _turned(images: Affine, texts: Affine, seed: int) -> list[Affine]:
    """Both in the one basis that lies nearest to a seeded draw, which changes no cosine.

    Rounding decides the signs of the directions, and the order of close ones. Adam would tell those apart.
    """
    both = torch.cat([F.normalize(one.weight, dim=(0, 1)) for one in (images, texts)], 1)
    draw = torch.randn(both.shape, dtype=both.dtype, generator=torch.Generator().manual_seed(seed))
    left, _, right = torch.linalg.svd(draw @ both.T)
    turn = left @ right
    return [Affine(turn @ one.weight, turn @ one.bias) for one in (images, texts)]


def _sized(layer: Affine, states: Tensor) -> Affine:
    size = layer(states).square().mean().sqrt()
    return layer.scaled(OUTPUT_SIZE * states.abs().sum(1).mean() / size.clamp(min=1e-12))
