"""The only module that talks to the process group. Every process must make the same calls."""

from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object, reduce
from torch import Tensor
from tqdm import tqdm

from hf_multiloss.common.errors import InputError


def sum_over_processes(values: Tensor) -> Tensor:
    """One all-reduce, without gradient."""
    return reduce(values.detach(), reduction="sum")


def gather_rounds[T](mine: list[T]) -> list[T]:
    """Every process's items, one per micro-batch, in the order of the step's records.

    That is the first item of each process, then the second of each, and so on.
    """
    return [item for one_round in zip(*from_all_processes(mine), strict=True) for item in one_round]


def from_all_processes[T](value: T) -> list[T]:
    return gather_object([value])


def share_out[T](work: Callable[[Any], T], batches: Sequence[Sized], bar: tqdm) -> list[T]:
    """Each process works on a share of the batches, and gets the results of all, in order."""
    state, mine = PartialState(), []
    for batch in batches[state.process_index :: state.num_processes]:
        mine.append(work(batch))
        bar.update(min(len(batch) * state.num_processes, bar.total - bar.n))
    shares = from_all_processes(mine)
    return [shares[number % len(shares)][number // len(shares)] for number in range(len(batches))]


def progress_bar(title: str, images: int) -> tqdm:
    """Only the first process shows it."""
    return tqdm(desc=title, total=images, unit="image", delay=1, disable=PartialState().process_index > 0)


def is_sharded(weight: Tensor) -> bool:
    """By ZeRO-3, which makes it whole only while its own module runs."""
    return hasattr(weight, "ds_id")


def gathered(weight: Tensor, to_change: bool = False) -> AbstractContextManager:
    """Inside it the weight is whole. Under ZeRO-3 that is one all-gather."""
    if not is_sharded(weight):
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters([weight], modifier_rank=0 if to_change else None)


def overwrite(weight: Tensor, values: Tensor) -> None:
    with gathered(weight, to_change=True):
        weight.data.copy_(values)


def wait_for_all() -> None:
    PartialState().wait_for_everyone()


def on_first_process[T](work: Callable[[], T]) -> T:
    """Every process gets its result, or raises its `InputError`."""
    outcome: Any = None
    if PartialState().process_index == 0:
        try:
            outcome = work()
        except InputError as error:
            outcome = error
    if isinstance(outcome := from_all_processes(outcome)[0], InputError):
        raise outcome
    return outcome
