"""Feeding the model one step at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn
from torch.utils.data import DataLoader

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.sampling import DrawnRecords, Records, StepSampler
from hf_multiloss.objective.step import Step
from hf_multiloss.training.arguments import MultiLossArguments


class StepLoader(DataLoader):
    """One process's micro-batches, on the CPU. The sampler shards, so Accelerate must not do so again."""

    def __init__(
        self, records: Records, sampler: StepSampler, collate: Callable[..., Any], args: MultiLossArguments
    ) -> None:
        super().__init__(
            DrawnRecords(records),  # type: ignore[arg-type]
            batch_sampler=sampler,
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
            generator=torch.Generator(),  # or starting an epoch would draw from the run's random state
        )
        self.records = records
        self.step_sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        self.step_sampler.epoch = epoch

    def steps(self) -> Iterator[list[dict[str, Any]]]:
        batches = iter(self)
        for rounds in self.step_sampler.rounds_per_step():
            yield list(islice(batches, rounds))


def count_records(records: Any, role: str) -> int:
    if isinstance(records, dict) or not hasattr(records, "__len__"):
        raise InputError(f'The {role} data must be one list or Dataset of records, such as data["train"].')
    if len(records) == 0:
        raise InputError(f"The {role} data has no records.")
    return len(records)


@torch.no_grad()
def run_first_pass(
    model: nn.Module, batches: Sequence[dict[str, Any]], step: Step, device: torch.device
) -> None:
    """Embeds every micro-batch, so that each one's real pass can compare its pairs with all of the step's."""
    embedded = [
        model(**send_to_device(batch, device), place=place, first_pass=True).embeddings
        for batch, place in zip(batches, step.places, strict=True)
    ]
    for name in embedded[0]:
        step.share(name, [embeddings[name] for embeddings in embedded])
