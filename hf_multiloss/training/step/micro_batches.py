"""What training and evaluation both do with a step's micro-batches: place them, and add up their losses."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.processes import sum_over_processes
from hf_multiloss.common.transfers import upload_batch
from hf_multiloss.objective.step import Place, Step
from hf_multiloss.training.arguments import MultiLossArguments


def needs_first_pass(batches: Sequence[Any], looks_across_step: bool, exact: bool) -> bool:
    return len(batches) > 1 and looks_across_step and exact


def place_in_step(
    model: nn.Module,
    batches: Sequence[dict[str, Any]],
    args: MultiLossArguments,
    seed: int,
    looks_across_step: bool,
    exact: bool = True,
) -> list[Place]:
    """Gives each of this process's micro-batches what it must know of the others and of other processes."""
    make_step = partial(
        Step,
        process=args.process_index,
        processes=args.world_size,
        texts_per_image=args.compared_texts_per_image,
    )
    step = make_step(batches, seed)
    if len(batches) > 1 and not exact:
        rounds = [make_step([batch], stable_key(seed, n), within=step) for n, batch in enumerate(batches)]
        return [one_round.places[0] for one_round in rounds]
    if needs_first_pass(batches, looks_across_step, exact):
        # So that each micro-batch's real pass can compare its pairs with all of the step's.
        with torch.no_grad():
            embedded = [
                model(**upload_batch(batch, args.device), place=place, first_pass=True).embeddings
                for batch, place in zip(batches, step.places, strict=True)
            ]
        for name in embedded[0]:
            step.share(name, [embeddings[name] for embeddings in embedded])
    return step.places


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
