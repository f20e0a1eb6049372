"""What a run's logs say of its losses: what is wrong, and how hard each one pulls at the end."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from hf_multiloss.common.dominance import DOMINANT_RATIO, damping, ratio
from hf_multiloss.reporting.runs import Run

LAST_MEASUREMENTS = 3  # one step's gradient is noisy

Entry = Mapping[str, Any]

# The first group that a run has is what it is judged by. Turning those down would not raise its score.
OWN_LOSSES = ({"lm"}, {"itc", "sigmoid"}, {"contrastive", "classification"})

OPPOSED_COSINE = -0.2
# In a row, since one step's gradient is noisy.
MEASUREMENTS_TO_DOMINATE, MEASUREMENTS_TO_OPPOSE = 2, 3


class Finding(NamedTuple):
    step: int
    subject: str  # the same for a later finding of the same kind on the same losses
    text: str


def diagnose(log_history: Sequence[Entry]) -> list[Finding]:
    """Each subject once, at the step where it first held."""
    measured = [entry for entry in log_history if named("grad_norm_", entry)]
    first: dict[str, Finding] = {}
    for finding in [*_dominance(measured), *_opposition(measured)]:
        first.setdefault(finding.subject, finding)
    return sorted(first.values())


def named(prefix: str, entry: Entry) -> dict[str, float]:
    """An entry's finite figures of one kind, by the rest of their names."""
    found = {key.removeprefix(prefix): value for key, value in entry.items() if key.startswith(prefix)}
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, float | int) and math.isfinite(value)
    }


def norms_in_full(entry: Entry) -> dict[str, float]:
    """As they would be if no loss were held back or scheduled down. Those of 0 are left out."""
    reach, scheduled = named("warmup_", entry), named("scheduled_", entry)
    shares = {name: reach.get(name, 1) * scheduled.get(name, 1) for name in named("grad_norm_", entry)}
    return {
        name: norm / shares[name]
        for name, norm in named("grad_norm_", entry).items()
        if norm * shares[name] > 0
    }


def dominates(name: str, norms: Mapping[str, float], in_full: Mapping[str, float]) -> bool:
    """Not the task's own loss, and not just because others are held back or scheduled down on purpose."""
    return not _is_own(name, norms) and min(ratio(name, norms), ratio(name, in_full)) > DOMINANT_RATIO


def _is_own(name: str, losses: Collection[str]) -> bool:
    return name in next((group for group in OWN_LOSSES if group.intersection(losses)), ())


def _dominance(measured: Sequence[Entry]) -> Iterator[Finding]:
    blamed: set[str] = set()
    for window in _windows(measured, MEASUREMENTS_TO_DOMINATE):
        last = window[-1]
        for name in sorted(named("grad_norm_", last).keys() - blamed):
            earlier, latest = (entry.get(f"weight_{name}", 1) for entry in (window[0], last))
            if latest < 0.9 * earlier:  # it is being turned down already
                continue
            if all(dominates(name, named("grad_norm_", one), norms_in_full(one)) for one in window):
                now = ratio(name, named("grad_norm_", last))
                blamed.add(name)
                factors = damping(norms_in_full(last))
                weights = {loss: one * factors.get(loss, 1) for loss, one in _given_weights(last).items()}
                flag = ",".join(f"{loss}={weight:.2g}" for loss, weight in weights.items())
                subject, times = f"{name} dominates", f"{now:.{int(now < 10)}f}x"
                text = f"{subject}: {times} the others; try --loss_weights {flag}"
                yield Finding(last["step"], subject, text)


def _given_weights(entry: Entry) -> dict[str, float]:
    """Without the schedule. One that it has taken to 0 is unknown, and any positive number keeps it on."""
    scheduled = named("scheduled_", entry)
    return {
        name: weight / scheduled.get(name, 1) if weight else 1
        for name, weight in named("weight_", entry).items()
    }


def _opposition(measured: Sequence[Entry]) -> Iterator[Finding]:
    for window in _windows(measured, MEASUREMENTS_TO_OPPOSE):
        for pair in named("cosine_", window[-1]):
            cosines = [named("cosine_", entry).get(pair, 0) for entry in window]
            if max(cosines) < OPPOSED_COSINE:
                subject = f"{pair.replace('_vs_', ' and ')} pull in opposite directions"
                text = f"{subject}: cosine {fmean(cosines):.2f}; lower the weight of the one you need less"
                yield Finding(window[-1]["step"], subject, text)


def _windows(entries: Sequence[Entry], size: int) -> Iterator[Sequence[Entry]]:
    return (entries[end - size : end] for end in range(size, len(entries) + 1))


class Pull(NamedTuple):
    loss: str
    weight: float | None
    norm: float
    share: float  # of the sum of the norms
    ratio: float  # to the mean of the others
    dominates: bool
    is_own: bool  # the task's
    is_held_back: bool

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
    weights, held_back = named("weight_", measured[-1]), named("warmup_", measured[-1])
    pulls = [
        Pull(
            name,
            weights.get(name),
            norm,
            share=norm / sum(norms.values()),
            ratio=ratio(name, norms),
            dominates=dominates(name, norms, in_full),
            is_own=_is_own(name, norms),
            is_held_back=name in held_back,
        )
        for name, norm in norms.items()
    ]
    return Balance([entry["step"] for entry in measured], pulls)


def _means(measurements: list[dict[str, float]]) -> dict[str, float]:
    """For the losses of the last one."""
    return {name: fmean(one[name] for one in measurements if name in one) for name in measurements[-1]}
