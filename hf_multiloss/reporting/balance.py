"""How hard each loss pulls on the shared weights at the end of a run."""

from statistics import fmean
from typing import NamedTuple

from hf_multiloss.common.dominance import DOMINANT_RATIO, ratio
from hf_multiloss.reporting.findings import fair_ratio, named, norms_in_full
from hf_multiloss.reporting.runs import Run

LAST_MEASUREMENTS = 3  # one step's gradient is noisy


class Pull(NamedTuple):
    loss: str
    weight: float | None
    norm: float
    share: float  # of the sum of the norms
    ratio: float  # to the mean of the others
    dominates: bool
    is_warming_up: bool

    @property
    def only_seems_to_dominate(self) -> bool:
        return self.ratio > DOMINANT_RATIO and not self.dominates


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
    norms = _means([named("grad_norm_", entry) for entry in measured])
    in_full = _means([norms_in_full(entry) for entry in measured])
    weights, warming_up = named("weight_", measured[-1]), named("warmup_", measured[0])
    pulls = [
        Pull(
            name,
            weights.get(name),
            norm,
            share=norm / sum(norms.values()),
            ratio=ratio(name, norms),
            dominates=fair_ratio(name, norms, in_full) > DOMINANT_RATIO,
            is_warming_up=name in warming_up,
        )
        for name, norm in norms.items()
    ]
    return Balance([entry["step"] for entry in measured], pulls)


def _means(measurements: list[dict[str, float]]) -> dict[str, float]:
    """For the losses of the last one."""
    return {name: fmean(one[name] for one in measurements if name in one) for name in measurements[-1]}
