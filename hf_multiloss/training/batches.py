"""Feeding the model one step at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn
from torch.utils.data import DataLoader

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.keys import stable_key
from hf_multiloss.data.sampling import DrawnRecords, Records, StepSampler
from hf_multiloss.data.streams import StreamSampler
from hf_multiloss.objective.step import Place, Step
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.guard import shield_worker


class StepLoader(DataLoader):
    """One process's micro-batches, on the CPU. The sampler shards, so Accelerate must not do so again."""

    def __init__(
        self,
        records: Records,
        sampler: StepSampler | StreamSampler,
        collate: Callable[..., Any],
        args: MultiLossArguments,
    ) -> None:
        super().__init__(
            DrawnRecords(records),  # type: ignore[arg-type]
            batch_sampler=sampler,
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            worker_init_fn=shield_worker,
            generator=torch.Generator(),  # or starting an epoch would draw from the run's random state
        )
        self.records = records
        self.step_sampler: Any = sampler

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self.step_sampler, StepSampler):  # a stream's run is one epoch
            self.step_sampler.set_epoch(epoch)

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


def training_sampler(records: Any, args: MultiLossArguments) -> StepSampler:
    step_size = args.records_per_step
    count = count_records(records, "training")
    if args.dataloader_drop_last and count < step_size:
        raise InputError(f"--dataloader_drop_last leaves nothing of {count} records in steps of {step_size}.")
    return StepSampler(
        count,
        step_size,
        args.per_device_train_batch_size,
        args.process_index,
        args.world_size,
        seed=args.sampling_seed,
        drop_last=args.dataloader_drop_last,
    )


def stream_sampler(stream: Any, args: MultiLossArguments) -> StreamSampler:
    rounds, batch_size = args.max_steps * args.gradient_accumulation_steps, args.per_device_train_batch_size
    return StreamSampler(stream, rounds, batch_size, args.process_index, args.world_size, args.sampling_seed)


def needs_first_pass(batches: Sequence[Any], looks_across_step: bool, exact: bool) -> bool:
    return len(batches) > 1 and looks_across_step and exact


def place_in_step(
    model: nn.Module,
    batches: Sequence[dict[str, Any]],
    args: MultiLossArguments,
    seed: int,
    looks_across_step: bool,
    head_reach: float = 1.0,
    exact: bool = True,
) -> list[Place]:
    """Gives each of this process's micro-batches what it must know of the others and of other processes."""
    make_step = partial(Step, process=args.process_index, processes=args.world_size, head_reach=head_reach)
    step = make_step(batches, seed)
    if len(batches) > 1 and not exact:
        rounds = [make_step([batch], stable_key(seed, n), within=step) for n, batch in enumerate(batches)]
        return [one_round.places[0] for one_round in rounds]
    if needs_first_pass(batches, looks_across_step, exact):
        _run_first_pass(model, batches, step, args.device)
    return step.places


@torch.no_grad()
def _run_first_pass(
    model: nn.Module, batches: Sequence[dict[str, Any]], step: Step, device: torch.device
) -> None:
    """Embeds every micro-batch, so that each one's real pass can compare its pairs with all of the step's."""
    embedded = [
        model(**send_to_device(batch, device), place=place, first_pass=True).embeddings
        for batch, place in zip(batches, step.places, strict=True)
    ]
    for name in embedded[0]:
        step.share(name, [embeddings[name] for embeddings in embedded])
