"""Each loss's weight at each step. What it has learned is in the loss's run state, so checkpoints hold it."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from hf_multiloss.common.dominance import damping
from hf_multiloss.common.processes import sum_over_processes
from hf_multiloss.objective.loss import Loss
from hf_multiloss.reporting.findings import norms_in_full
from hf_multiloss.training.weights.schedule import scheduled_weight

NEW_NORMS_SHARE = 0.5  # of the running mean of each norm's logarithm
# Adam's, for the log-variances. At this rate a weight can change by a factor of e in 100 steps.
RATE, MOMENTUM, SQUARE_MOMENTUM = 0.01, 0.9, 0.999
LARGEST_LOG_VARIANCE = math.log(1000)


class FixedWeights:
    """The given weights, or those of the schedule."""

    def __init__(self, losses: Mapping[str, Loss], args: Any) -> None:
        self._losses, self._schedule = losses, args.weight_points

    def weights(self, step: int, total: int) -> dict[str, float]:
        """After `step` of `total` steps."""
        return {
            name: scheduled_weight(self._schedule.get(name, []), loss.weight, step, total)
            for name, loss in self._losses.items()
        }

    def shares(self, step: int, total: int) -> dict[str, float]:
        """Each scheduled weight, as a share of the given one."""
        scheduled = FixedWeights.weights(self, step, total)
        return {name: scheduled[name] / self._losses[name].weight for name in self._schedule}

    def learn(
        self, values: Mapping[str, torch.Tensor], logs: Mapping[str, float], weights: Mapping[str, float]
    ) -> None:
        """From one step: this process's part of each loss, what the monitor found, and the weights used."""

    def _state(self, name: str, key: str, start: list[float]) -> list[float]:
        found = self._losses[name].run_state.get(key)
        return start if found is None else found.tolist()

    def _keep(self, name: str, key: str, values: list[float]) -> None:
        self._losses[name].run_state[key] = torch.tensor(values)


class GradientBalance(FixedWeights):
    """Turns a loss down while its gradient would dominate, and never above its given weight."""

    def weights(self, step: int, total: int) -> dict[str, float]:
        given = super().weights(step, total)
        known = {name: self._state(name, "log_norm", []) for name in given}
        # Of the weights without their schedule, or this would undo it.
        factors = damping(
            {name: self._losses[name].weight * math.exp(log[0]) for name, log in known.items() if log}
        )
        return {name: weight * factors.get(name, 1) for name, weight in given.items()}

    def learn(
        self, values: Mapping[str, torch.Tensor], logs: Mapping[str, float], weights: Mapping[str, float]
    ) -> None:
        for name, norm in norms_in_full(logs).items():
            new = math.log(norm * logs.get(f"scheduled_{name}", 1) / weights[name])
            [old] = self._state(name, "log_norm", [new])
            self._keep(name, "log_norm", [old + NEW_NORMS_SHARE * (new - old)])


class UncertaintyBalance(FixedWeights):
    """Learns each loss's log-variance s, to minimise `weight * loss / exp(s) + s / 2` (Kendall et al. 2018).

    Its gradient needs only the step's losses, so it takes its Adam steps here, alike under every layout.
    """

    def weights(self, step: int, total: int) -> dict[str, float]:
        given = super().weights(step, total)
        return {
            name: weight / math.exp(self._state(name, "variance", [0])[0]) for name, weight in given.items()
        }

    def learn(
        self, values: Mapping[str, torch.Tensor], logs: Mapping[str, float], weights: Mapping[str, float]
    ) -> None:
        totals = sum_over_processes(torch.stack(list(values.values())))
        if not totals.isfinite().all():
            return
        for name, total in zip(values, totals.tolist(), strict=True):
            if weights[name] and total > 0:  # below 0 the objective has no minimum
                log, mean, square, steps = self._state(name, "variance", [0, 0, 0, 0])
                gradient, steps = 0.5 - weights[name] * total, steps + 1
                mean += (1 - MOMENTUM) * (gradient - mean)
                square += (1 - SQUARE_MOMENTUM) * (gradient**2 - square)
                size = math.sqrt(square / (1 - SQUARE_MOMENTUM**steps)) + 1e-8
                log -= RATE * mean / (1 - MOMENTUM**steps) / size
                log = max(-LARGEST_LOG_VARIANCE, min(log, LARGEST_LOG_VARIANCE))
                self._keep(name, "variance", [log, mean, square, steps])


BALANCERS = {"fixed": FixedWeights, "gradient": GradientBalance, "uncertainty": UncertaintyBalance}
