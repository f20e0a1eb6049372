"""Running means of each loss, and of what it logs."""

from typing import Any

import torch
from torch import Tensor

from hf_multiloss.common.processes import sum_over_processes


class LossLog:
    """Sums stay on the device until they are read, so logging does not make a step wait for it."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._step_weight = self._total_weight = 0

    def count_step(self, weight: int = 1) -> None:
        """Begins a step, which counts `weight` times in the means."""
        self._step_weight = weight
        self._total_weight += weight

    def add(self, output: Any) -> None:
        """Adds one micro-batch's parts of the step's figures."""
        losses = {f"loss_{name}": value for name, value in output.losses.items()}
        for name, value in (losses | output.logs).items():
            self._sums[name] = self._sums.get(name, 0) + self._step_weight * value.detach()

    def take_means(self) -> dict[str, float]:
        """Since the last call. Runs one all-reduce."""
        if not self._sums or not self._total_weight:
            return {}
        sums = torch.stack(list(self._sums.values()))
        means = sum_over_processes(sums) / self._total_weight
        named = dict(zip(self._sums, means.tolist(), strict=True))
        self._sums, self._total_weight = {}, 0
        return named
