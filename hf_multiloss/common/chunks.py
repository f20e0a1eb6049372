"""Taking a long series a few items at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice

from hf_multiloss.common.errors import InputError


def batches_of[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    if size < 1:
        raise InputError(f"The batch size is {size}. Give at least 1.")
    waiting = iter(items)
    while batch := list(islice(waiting, size)):
        yield batch
