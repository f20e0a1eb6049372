"""Training on records that can only be read in order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from PIL import Image

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.batches.samplers import Draw
from hf_multiloss.data.records import Record

RECORDS_TO_PLAN_WITH = 2000


def is_stream(records: Any) -> bool:
    return isinstance(records, Iterable) and not hasattr(records, "__len__")


def start_of(stream: Iterable[Record]) -> list[Record]:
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

    Every process reads the whole stream, so that a step's records do not depend on the layout. Only its own
    share is decoded, by its workers, and on resuming nothing that is passed over is.
    """

    stream: Iterable[Record]
    rounds: int
    batch_size: int
    process: int
    processes: int
    seed: int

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
