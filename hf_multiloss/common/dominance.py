"""When one loss's gradient drowns the others. The balancer and the warnings must agree on it."""

from collections.abc import Mapping
from statistics import fmean

DOMINANT_RATIO, BALANCED_RATIO = 3.0, 1.5


def ratio(name: str, norms: Mapping[str, float]) -> float:
    """To the mean of the others; 0 if there is nothing to compare."""
    others = [norm for other, norm in norms.items() if other != name]
    return norms.get(name, 0) / fmean(others) if any(others) else 0.0


def damping(norms: Mapping[str, float]) -> dict[str, float]:
    """A factor for the largest norm, if it is over `BALANCED_RATIO` times the mean of the others.

    It is never taken below the second largest, or one weak loss would drag all the others down.
    """
    if len(norms) < 2:
        return {}
    largest, second = sorted(norms, key=lambda name: -norms[name])[:2]
    return {largest: min(1, max(BALANCED_RATIO / ratio(largest, norms), norms[second] / norms[largest]))}
