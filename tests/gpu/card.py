"""The card that these tests run on: a real one, or the simulated one under `-p tests.simulated_cuda`."""

import sys
import warnings
from contextlib import contextmanager

import pytest
import torch

SIMULATOR = sys.modules.get("tests.simulated_cuda")
needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
needs_simulator = pytest.mark.skipif(SIMULATOR is None, reason="needs the simulated card")


def slow_when_simulated(test):
    return pytest.mark.full(test) if SIMULATOR else test


@contextmanager
def noting_waits():
    """Gives a list, which afterwards has each place where the host waited for the card."""
    waits = []
    if SIMULATOR:
        with SIMULATOR.counting() as counts:
            yield waits
        waits += counts.waits.elements()
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [(one.filename, one.lineno) for one in caught if "called a synchronizing" in str(one.message)]


@contextmanager
def capped(size):
    """The process may hold only this many bytes."""
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
