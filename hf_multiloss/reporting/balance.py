"""How hard each loss pulls on the shared weights at the end of a run."""

from statistics import fmean
from typing import NamedTuple

from hf_multiloss.reporting.diagnosis import DOMINANT_RATIO, named, ratio
from hf_multiloss.reporting.runs import Run

LAST_MEASUREMENTS = 3  # one step's gradient is noisy


class Pull(NamedTuple):
    loss: str
    weight: float | None
    norm: float
    share: float  # of the sum of the norms
    ratio: float  # to the mean of the others
    is_warming_up: bool

    @property
    def dominates(self) -> bool:
        return self.ratio > DOMINANT_RATIO


class Balance(NamedTuple):
    steps: list[int]  # those whose norms are averaged
    pulls: list[Pull]

    @property
    def strongest(self) -> Pull:
        return max(self.pulls, key=lambda pull: pull.norm)

    @property
    def weakest(self) -> Pull:
        return min(self.pulls, key=lambda pull: pull.norm)


def final_balance(run: Run) -> Balance | None:
    """None if the monitor found no gradient."""
    measured = [entry for entry in run.logs if any(named("grad_norm_", entry).values())][-LAST_MEASUREMENTS:]
    if not measured:
        return None
    found, last = [named("grad_norm_", entry) for entry in measured], measured[-1]
    norms = {name: fmean(one[name] for one in found if name in one) for name in found[-1]}
    total, weights, held_back = sum(norms.values()), named("weight_", last), named("warmup_", measured[0])
    pulls = [
        Pull(name, weights.get(name), norm, norm / total, ratio(name, norms), name in held_back)
        for name, norm in norms.items()
    ]
    return Balance([entry["step"] for entry in measured], pulls)
