"""A factor on each loss's weight. What is learned is in the loss's run state, so checkpoints hold it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hf_multiloss.common.dominance import DOMINANT_RATIO, damping, ratio
from hf_multiloss.common.processes import sum_over_processes
from hf_multiloss.objective.objective import Objective
from hf_multiloss.training.weights.monitor import Measurement

NEW_NORMS_SHARE = 0.5  # of the running mean of each norm's logarithm
# Adam's, for the log-variances. At this rate a weight can change by a factor of e in 100 steps.
RATE, MOMENTUM, SQUARE_MOMENTUM = 0.01, 0.9, 0.999
LARGEST_LOG_VARIANCE = math.log(1000)


class StepWeights(NamedTuple):
    weights: dict[str, float]
    scheduled: dict[str, float]  # each scheduled weight, as a share of the given one
    warmup: dict[str, float]  # for a loss on new heads, the share of its gradient that reaches the towers

    @property
    def logs(self) -> dict[str, float]:
        kinds = {"weight": self.weights, "scheduled": self.scheduled, "warmup": self.warmup}
        return {f"{kind}_{name}": value for kind, values in kinds.items() for name, value in values.items()}


class Balancer:
    """Leaves the weights as they are."""

    def __init__(self, losses: Objective) -> None:
        self._losses = losses

    def balance(self, weights: dict[str, float]) -> dict[str, float]:
        return weights

    def curb(self, planned: StepWeights, measurement: Measurement | None) -> StepWeights:
        """A step's weights, once its own gradients have been measured."""
        return planned

    def learn(self, used: StepWeights, values: Mapping[str, Tensor], measurement: Measurement | None) -> None:
        """From one step. `values` are this process's part of each loss."""

    def _state(self, name: str, key: str, start: list[float]) -> list[float]:
        found = self._losses.active[name].run_state.get(key)
        return start if found is None else found.tolist()

    def _keep(self, name: str, key: str, values: list[float]) -> None:
        self._losses.active[name].run_state[key] = torch.tensor(values)


class GradientBalancer(Balancer):
    """Turns a loss down while its gradient would dominate, and never above its given weight."""

    def balance(self, weights: dict[str, float]) -> dict[str, float]:
        known = {name: self._state(name, "log_norm", []) for name in weights}
        # Of the weights without their schedule, or this would undo it.
        factors = damping(
            {name: self._losses.weights[name] * math.exp(log[0]) for name, log in known.items() if log}
        )
        return {name: weight * factors.get(name, 1) for name, weight in weights.items()}

    def curb(self, planned: StepWeights, measurement: Measurement | None) -> StepWeights:
        """The running means lag, and the first step has none, so a loss may still dominate this one."""
        in_full = {
            name: norm * planned.weights[name] / share
            for name, norm in (measurement.norms if measurement else {}).items()
            if norm and (share := planned.warmup.get(name, 1) * planned.scheduled.get(name, 1))
        }
        if not any(ratio(name, in_full) > DOMINANT_RATIO for name in in_full):
            return planned
        factors = damping(in_full)
        return planned._replace(
            weights={name: one * factors.get(name, 1) for name, one in planned.weights.items()}
        )

    def learn(self, used: StepWeights, values: Mapping[str, Tensor], measurement: Measurement | None) -> None:
        for name, norm in measurement.norms.items() if measurement else ():
            if norm * used.weights[name] * (reach := used.warmup.get(name, 1)) > 0:
                new = math.log(norm / reach)  # in full, or balancing would undo the holding back
                [old] = self._state(name, "log_norm", [new])
                self._keep(name, "log_norm", [old + NEW_NORMS_SHARE * (new - old)])


class UncertaintyBalancer(Balancer):
    """Learns each loss's log-variance s, to minimise `weight * loss / exp(s) + s / 2` (Kendall et al. 2018).

    Its gradient needs only the step's losses, so it takes its Adam steps here, alike in every set-up.
    """

    def balance(self, weights: dict[str, float]) -> dict[str, float]:
        return {name: one / math.exp(self._state(name, "variance", [0])[0]) for name, one in weights.items()}

    def learn(self, used: StepWeights, values: Mapping[str, Tensor], measurement: Measurement | None) -> None:
        totals = sum_over_processes(torch.stack(list(values.values()))).cpu()
        if not totals.isfinite().all():
            return
        for name, total in zip(values, totals.tolist(), strict=True):
            if used.weights[name] and total > 0:  # below 0 the objective has no minimum
                log, mean, square, steps = self._state(name, "variance", [0, 0, 0, 0])
                gradient, steps = 0.5 - used.weights[name] * total, steps + 1
                mean += (1 - MOMENTUM) * (gradient - mean)
                square += (1 - SQUARE_MOMENTUM) * (gradient**2 - square)
                size = math.sqrt(square / (1 - SQUARE_MOMENTUM**steps)) + 1e-8
                log -= RATE * mean / (1 - MOMENTUM**steps) / size
                log = max(-LARGEST_LOG_VARIANCE, min(log, LARGEST_LOG_VARIANCE))
                self._keep(name, "variance", [log, mean, square, steps])


BALANCERS = {"fixed": Balancer, "gradient": GradientBalancer, "uncertainty": UncertaintyBalancer}
