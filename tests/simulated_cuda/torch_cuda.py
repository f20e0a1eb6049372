"""What `torch.cuda` says of the card."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.simulated_cuda.counts import note_wait
from tests.simulated_cuda.device import card
from tests.simulated_cuda.kernels import generator


class _NoSwitch(nullcontext):
    def __init__(self, device):
        super().__init__()


def _properties(device=None):
    major, minor = card.capability
    return SimpleNamespace(
        name=card.name, major=major, minor=minor, total_memory=card.total, multi_processor_count=40
    )


def _nothing(*_, **__):
    return None


FUNCTIONS = {
    **dict.fromkeys(("_lazy_init", "init", "set_device", "empty_cache"), _nothing),
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "is_current_stream_capturing": lambda: False,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "synchronize": lambda device=None: note_wait("synchronize"),
    "get_device_properties": _properties,
    "get_device_capability": lambda device=None: card.capability,
    "get_device_name": lambda device=None: f"simulated {card.name}",
    "mem_get_info": lambda device=None: (card.total - card.held, card.total),
    "memory_reserved": lambda device=None: card.held,
    "memory_allocated": lambda device=None: card.held,
    "max_memory_allocated": lambda device=None: card.peak,
    "reset_peak_memory_stats": lambda device=None: setattr(card, "peak", card.held),
    "get_per_process_memory_fraction": lambda device=None: card.share,
    "set_per_process_memory_fraction": lambda share, device=None: setattr(card, "share", share),
    "manual_seed": generator.manual_seed,
    "manual_seed_all": generator.manual_seed,
    "get_rng_state": lambda device=None: generator.get_state(),
    "set_rng_state": lambda state, device=None: generator.set_state(state),
}


def _apart(function):
    """The compiler wants each name to have an object of its own."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def install():
    for name, function in FUNCTIONS.items():
        own = _apart(function)
        for module in (torch.cuda, torch.cuda.random):
            if hasattr(module, name):
                setattr(module, name, own)
    torch.cuda.device, torch.cuda._initialized = _NoSwitch, True
    torch.accelerator.empty_cache = _apart(_nothing)
    torch.backends.cuda.is_built = lambda: True
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: (
        _bytes_of(self).clone().untyped_storage() if self.is_cuda else clone(self)
    )
    torch.storage._to = lambda self, device, non_blocking=False: _bytes_of(self).to(device).untyped_storage()
