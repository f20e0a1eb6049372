"""Feeding the model one step at a time."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.batches.samplers import DrawnRecords, StepSampler, StreamSampler, is_stream
from hf_multiloss.data.records import Records
from hf_multiloss.training.arguments import MultiLossArguments


class StepLoader(DataLoader):
    """One process's micro-batches, on the CPU. The sampler shards, so Accelerate must not do so again."""

    generator: torch.Generator

    def __init__(
        self,
        records: Records,
        sampler: StepSampler | StreamSampler,
        collate: Callable[..., Any],
        args: MultiLossArguments,
        survey: Any = None,
    ) -> None:
        # Python's own default would run the user's script again in each worker, and pickle the collator.
        forks = args.dataloader_num_workers and sys.platform == "linux"
        super().__init__(
            DrawnRecords(records),  # type: ignore[arg-type]
            batch_sampler=sampler,
            collate_fn=collate,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
            multiprocessing_context=args.dataloader_multiprocessing_context or ("fork" if forks else None),
            worker_init_fn=partial(shield_worker, os.getpid()),
            generator=torch.Generator(),  # or starting an epoch would draw from the run's random state
        )
        self.records, self.survey = records, survey
        self._seed = stable_key(args.sampling_seed, "workers", args.process_index)
        self.generator.manual_seed(self._seed)
        self.step_sampler: Any = sampler

    def set_epoch(self, epoch: int) -> None:
        self.generator.manual_seed(stable_key(self._seed, epoch))  # it seeds the workers' random numbers
        if isinstance(self.step_sampler, StepSampler):  # a stream's run is one epoch
            self.step_sampler.set_epoch(epoch)

    def steps(self) -> Iterator[list[dict[str, Any]]]:
        batches = iter(self)
        for rounds in self.step_sampler.rounds_per_step():
            yield list(islice(batches, rounds))


def training_sampler(records: Any, args: MultiLossArguments) -> Any:
    share = args.per_device_train_batch_size, args.process_index, args.world_size, args.sampling_seed
    if is_stream(records):
        rounds = args.gradient_accumulation_steps
        return StreamSampler(records, args.max_steps * rounds, *share, rounds)
    count, step_size = len(records), args.records_per_step
    if args.dataloader_drop_last and count < step_size:
        raise InputError(f"--dataloader_drop_last leaves nothing of {count} records in steps of {step_size}.")
    return StepSampler(count, step_size, *share, drop_last=args.dataloader_drop_last)


def shield_worker(trainer: int, _worker: int) -> None:
    """Launchers and schedulers signal a job's every process, but a loading worker must outlive the save."""

    def obey_only_the_trainer() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer:
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):  # not on macOS or Windows
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_only_the_trainer, daemon=True).start()
