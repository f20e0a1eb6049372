"""What a run's logs say of its losses: what is wrong, and how hard each one pulls at the end."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from hf_multiloss.common.dominance import DOMINANT_RATIO, damping, ratio
from hf_multiloss.reporting.runs import Run

LAST_MEASUREMENTS = 3  # one step's gradient is noisy

Entry = Mapping[str, Any]

OPPOSED_COSINE = -0.2
# In a row, since one step's gradient is noisy.
MEASUREMENTS_TO_DOMINATE, MEASUREMENTS_TO_OPPOSE = 2, 3
# Two of ITM's three rows are negatives, so always saying "no match" scores two thirds.
ITM_CHANCE, ITM_MARGIN, STEPS_FOR_ITM_TO_START = 2 / 3, 0.02, 100


class Finding(NamedTuple):
    step: int
    subject: str  # the same for a later finding of the same kind on the same losses
    text: str


def diagnose(log_history: Sequence[Entry]) -> list[Finding]:
    """Each subject once, at the step where it first held."""
    measured = [entry for entry in log_history if named("grad_norm_", entry)]
    first: dict[str, Finding] = {}
    for finding in [*_dominance(measured), *_opposition(measured), *_chance(log_history)]:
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
    """As they would be if neither warm-up nor schedule held a loss back. Those of 0 are left out."""
    reach, scheduled = named("warmup_", entry), named("scheduled_", entry)
    shares = {name: reach.get(name, 1) * scheduled.get(name, 1) for name in named("grad_norm_", entry)}
    return {
        name: norm / shares[name]
        for name, norm in named("grad_norm_", entry).items()
        if norm * shares[name] > 0
    }


def fair_ratio(name: str, norms: Mapping[str, float], in_full: Mapping[str, float]) -> float:
    """What decides whether a loss dominates, since warm-ups and schedules hold others back on purpose."""
    return min(ratio(name, norms), ratio(name, in_full))


def _dominance(measured: Sequence[Entry]) -> Iterator[Finding]:
    blamed: set[str] = set()
    for window in _windows(measured, MEASUREMENTS_TO_DOMINATE):
        last = window[-1]
        for name in sorted(named("grad_norm_", last).keys() - blamed):
            earlier, latest = (entry.get(f"weight_{name}", 1) for entry in (window[0], last))
            if latest < 0.9 * earlier:  # it is being turned down already
                continue
            now = [fair_ratio(name, named("grad_norm_", one), norms_in_full(one)) for one in window]
            if min(now) > DOMINANT_RATIO:
                blamed.add(name)
                factors = damping(norms_in_full(last))
                weights = {loss: one * factors.get(loss, 1) for loss, one in _given_weights(last).items()}
                flag = ",".join(f"{loss}={weight:.2g}" for loss, weight in weights.items())
                subject, times = f"{name} dominates", f"{now[-1]:.{int(now[-1] < 10)}f}x"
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


def _chance(log_history: Sequence[Entry]) -> Iterator[Finding]:
    """Judged on the later half of the steps so far, once the head has had its warm-up."""
    scored = [entry for entry in log_history if "itm_accuracy" in entry and "warmup_itm" not in entry]
    start, total = 0, 0.0
    for end, entry in enumerate(scored, start=1):
        total += entry["itm_accuracy"]
        while scored[start]["step"] <= entry["step"] / 2:
            start, total = start + 1, total - scored[start]["itm_accuracy"]
        accuracy = total / (end - start)
        has_had_time = entry["step"] - scored[0]["step"] >= STEPS_FOR_ITM_TO_START
        if has_had_time and accuracy < ITM_CHANCE + ITM_MARGIN:
            text = (
                f"itm is at chance: accuracy {accuracy:.2f}, where guessing gives {ITM_CHANCE:.2f}; train "
                "longer, or leave it out of --loss_weights"
            )
            yield Finding(entry["step"], "itm is at chance", text)
            return


def _windows(entries: Sequence[Entry], size: int) -> Iterator[Sequence[Entry]]:
    return (entries[end - size : end] for end in range(size, len(entries) + 1))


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
