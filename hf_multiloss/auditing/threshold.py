"""Where wrong captions end and right ones begin, in the user's own scores."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Normal

from hf_multiloss.common.chance import LEAST_AUROC

ROUNDS = 200
LEAST_SPREAD = 0.5
# The threshold allows for this share of wrong captions even where fewer show, or it would miss a lone one.
LEAST_ASSUMED_SHARE = 0.05
CANDIDATES = torch.linspace(-4, 4, 801, dtype=torch.float64)
SHUFFLED = Normal(torch.tensor(0.0, dtype=torch.float64), 1.0)  # the judge's scale makes it so


class Threshold(NamedTuple):
    """Pairs that score below `score` are suspects.

    Attributes:
        score: None if the pairs score no better than shuffled ones, so that right and wrong cannot be told.
        false_alarms: The number of right pairs to expect below it.
    """

    score: float | None
    false_alarms: float

    @classmethod
    def of(cls, scores: Tensor, shuffled: Tensor) -> Self:
        """The one at which the fewest pairs are expected on the wrong side."""
        if SHUFFLED.cdf(scores).mean() < LEAST_AUROC:
            return cls(None, 0.0)
        wrong_share, right = _mixture(scores)
        assumed, alarms = max(wrong_share, LEAST_ASSUMED_SHARE), right.cdf(CANDIDATES)
        best = (assumed * (1 - SHUFFLED.cdf(CANDIDATES)) + (1 - assumed) * alarms).argmin()
        score = float(CANDIDATES[best])
        flagged, expected = int((scores < score).sum()), float(alarms[best]) * (1 - wrong_share) * len(scores)
        return cls(score, min(flagged, max(expected, flagged - _wrong_below(score, scores, shuffled))))

    def suspects(self, score: float) -> bool:
        return self.score is not None and score < self.score


def _mixture(scores: Tensor) -> tuple[float, Normal]:
    """The share of pairs that score like shuffled ones, and the others' distribution, by EM."""
    as_wrong, is_right = SHUFFLED.log_prob(scores), SHUFFLED.cdf(scores)
    for _ in range(ROUNDS):
        mean = is_right @ scores / is_right.sum()
        spread = (is_right @ (scores - mean) ** 2 / is_right.sum()).sqrt()
        right = Normal(mean, spread.clamp(min=LEAST_SPREAD))
        is_right = (right.log_prob(scores) - as_wrong + is_right.mean().logit(1e-6)).sigmoid()
    return 1 - float(is_right.mean()), right


def _wrong_below(score: float, scores: Tensor, shuffled: Tensor) -> float:
    """Right pairs have a longer low tail than a normal curve, but seldom reach the shuffled ones' median.

    So about twice as many pairs are wrong as lie below that (Storey 2002).
    """
    if not len(shuffled):
        return 0.0
    return float(2 * (scores <= shuffled.median()).sum() * (shuffled < score).double().mean())
