"""Running means of each loss."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_multiloss.objective.processes import sum_over_processes


class LossLog:
    """Sums stay on the device until they are read, so logging does not make a step wait for it."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._step_weight = self._total_weight = 0

    def count_step(self, weight: int = 1) -> None:
        """Begins a step, which counts `weight` times in the means."""
        self._step_weight = weight
        self._total_weight += weight

    def add(self, losses: Mapping[str, Tensor]) -> None:
        """Adds one micro-batch's parts of the step's losses."""
        for name, value in losses.items():
            self._sums[name] = self._sums.get(name, 0) + self._step_weight * value.detach()

    def take_means(self) -> dict[str, float]:
        """`loss_<name>` since the last call. Runs one all-reduce."""
        if not self._sums or not self._total_weight:
            return {}
        sums = torch.stack(list(self._sums.values()))
        means = sum_over_processes(sums) / self._total_weight
        named = {f"loss_{name}": mean for name, mean in zip(self._sums, means.tolist(), strict=True)}
        self._sums, self._total_weight = {}, 0
        return named
