"""Passing over the broken images among many."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError
from hf_multiloss.data.images import open_image

THREADS, AT_ONCE = 4, 16

OnBroken = Callable[[InputError], object]


def readable(files: Iterable[str], on_broken: OnBroken | None) -> Iterator[str]:
    """Without `on_broken` it gives all, and whoever opens a broken one raises."""
    if on_broken is None:
        yield from files
        return
    with ThreadPoolExecutor(THREADS) as pool:
        for batch in batches_of(files, AT_ONCE):
            for file, fault in zip(batch, pool.map(_fault_of, batch), strict=True):
                if fault:
                    on_broken(fault)
                else:
                    yield file


def _fault_of(file: str) -> InputError | None:
    try:
        open_image(file, least_side=1)
    except InputError as error:
        return error
    return None
