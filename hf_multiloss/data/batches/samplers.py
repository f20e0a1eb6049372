"""Which records each process sees when. A step's records depend on the seed, not on the set-up."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.records import Record, Records

RECORDS_TO_PLAN_WITH = 2000


class Draw(NamedTuple):
    record: int | Record  # from a stream, the record itself
    seed: int | None  # of this use's augmentation
    filler: bool = False


@dataclass
class DrawnRecords:
    """Looks draws up, and adds what the collator needs to know about each."""

    records: Records

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, draw: Draw) -> Record:
        record = self.records[draw.record] if isinstance(draw.record, int) else draw.record
        index = draw.record if isinstance(draw.record, int) else None
        return {**record, "augmentation_seed": draw.seed, "filler": draw.filler, "drawn_from": index}


@dataclass
class StepSampler:
    """Yields one process's micro-batches, so that each record counts exactly once in an epoch.

    A step is `step_size` consecutive records of the epoch's order. It is dealt to the processes in turn,
    `batch_size` records each. A process with nothing left gets one record marked as filler, since every
    process must run the same modules. Without a seed the records keep their order and are not augmented.
    """

    records: int
    step_size: int
    batch_size: int
    process: int = 0
    processes: int = 1
    seed: int | None = None
    drop_last: bool = False
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def rounds_per_step(self) -> list[int]:
        """The number of micro-batches that each process runs in each step."""
        return [len(self._round_starts(step)) for step in self._steps()]

    def __len__(self) -> int:
        return sum(self.rounds_per_step())

    def __iter__(self) -> Iterator[list[Draw]]:
        order = np.arange(self.records)
        if self.seed is not None:
            np.random.default_rng(stable_key(self.seed, "order", self.epoch)).shuffle(order)
        for step in self._steps():
            for round_start in self._round_starts(step):
                start = round_start + self.process * self.batch_size
                mine = order[start : min(start + self.batch_size, step.stop)].tolist()
                yield [self._draw(record) for record in mine] or [Draw(0, None, filler=True)]

    def _steps(self) -> list[range]:
        end = self.records - self.records % self.step_size if self.drop_last else self.records
        return [range(start, min(start + self.step_size, end)) for start in range(0, end, self.step_size)]

    def _round_starts(self, step: range) -> range:
        return step[:: self.batch_size * self.processes]

    def _draw(self, record: int) -> Draw:
        seed = None if self.seed is None else stable_key(self.seed, "augmentation", self.epoch, record)
        return Draw(record, seed)


def is_stream(records: Any) -> bool:
    return isinstance(records, Iterable) and not hasattr(records, "__len__")


def first_records(stream: Iterable[Record]) -> list[Record]:
    """What stands for the stream when the task, classes, vocabulary and memory are settled."""
    if isinstance(stream, Iterator):
        raise InputError(
            "The training data can be read only once. Give a stream that can start again, such as "
            "`datasets.IterableDataset.from_generator(function)`."
        )
    return list(map(_with_small_image, islice(_one_pass(stream, 0), RECORDS_TO_PLAN_WITH)))


@dataclass
class StreamSampler:
    """Yields one process's micro-batches for a whole run. A stream that ends starts again.

    Every process reads the whole stream, so that a step's records do not depend on the set-up. Only its own
    share is decoded, by its workers, and on resuming nothing that is passed over is.
    """

    stream: Iterable[Record]
    rounds: int
    batch_size: int
    process: int
    processes: int
    seed: int
    rounds_of_a_step: int = 1

    def rounds_per_step(self) -> list[int]:
        return [self.rounds_of_a_step] * (self.rounds // self.rounds_of_a_step)

    def __len__(self) -> int:
        return self.rounds

    def __iter__(self) -> Iterator[list[Draw]]:
        numbered = enumerate(record for epoch in count() for record in _one_pass(self.stream, epoch))
        start = self.process * self.batch_size
        for _ in range(self.rounds):
            mine = list(islice(numbered, self.batch_size * self.processes))[start : start + self.batch_size]
            yield [Draw(record, stable_key(self.seed, "augmentation", number)) for number, record in mine]


def _with_small_image(record: Record) -> Record:
    """Planning needs no pixels, and thousands of decoded photographs would fill the memory."""
    has_pixels = isinstance(record.get("image"), Image.Image | dict)
    return {**record, "image": Image.new("RGB", (8, 8))} if has_pixels else record


def _one_pass(stream: Iterable[Record], epoch: int) -> Iterator[Record]:
    if hasattr(stream, "set_epoch"):
        stream.set_epoch(epoch)
    records = iter(stream)
    if (first := next(records, None)) is None:
        raise InputError("The training data has no records.")
    yield first
    yield from records
