"""Metrics as functions of sums over the images, so that the images can be resampled."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000
LEVEL = 0.95


def ratio(sums: Sequence[float]) -> float:
    return sums[0] / sums[1] if sums[1] else float("nan")


class Tally(NamedTuple):
    """`rows` has each image's counts, and `score` gives the metric from their sums."""

    rows: Sequence[Sequence[float]]
    score: Callable[[Sequence[float]], float] = ratio

    def resampled(self) -> np.ndarray:
        """The metric on sets that are drawn with replacement. Equally many images get the same draws."""
        rows, rng = np.asarray(self.rows, dtype=float), np.random.default_rng(0)
        draws = (rng.integers(len(rows), size=len(rows)) for _ in range(RESAMPLES))
        return np.array(
            [self.score((np.bincount(one, minlength=len(rows)) @ rows).tolist()) for one in draws]
        )


def interval(resampled: np.ndarray) -> tuple[float, float]:
    low, high = np.nanquantile(resampled, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return float(low), float(high)
