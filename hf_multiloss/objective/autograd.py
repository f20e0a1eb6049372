"""Changing a gradient but no value, and running a model with other weights or without leaving a trace."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def standing_in(model: Any, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """An instance attribute hides each parameter from `forward`.

    `functional_call` would replace the parameters themselves, which ZeRO-3's hooks must still find.
    Compiled layers run as they are written, since their graphs hold the real parameters.
    """
    with ExitStack() as undo, torch.compiler.set_stance("force_eager"):
        for name, value in weights.items():
            path, _, attribute = name.rpartition(".")
            attributes = vars(model.get_submodule(path))
            if attribute in attributes:  # an outer stand-in, or a shared module under another name
                undo.callback(attributes.update, {attribute: attributes[attribute]})
            else:
                undo.callback(attributes.pop, attribute)
            attributes[attribute] = value
        yield


@contextmanager
def leaving_no_trace(model: Any) -> Iterator[None]:
    """Puts back what a training pass may change: buffers, the losses' run state and the random state."""
    run_state = model.losses.run_state
    # A teacher changes only between steps, and is as large as the model.
    changing = [*model.buffers(), *(value for name, value in run_state.items() if ".teacher." not in name)]
    copies = [value.clone() for value in changing]
    device = model.device
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        model.losses.load_run_state(run_state)
        for value, before in zip(changing, copies, strict=True):
            value.detach().copy_(before)


def with_gradient_of(value: Tensor, source: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """Exactly `value`, with `scale` times its gradient sent to `source`."""
    return value.detach() + (source - source.detach()) * scale


def reshape_in_place(weight: Tensor, values: Tensor) -> None:
    """Gives a parameter values of another shape, and keeps it the same object for all who share it."""
    # Only a change of type makes autograd forget the old shape, which any earlier output would keep alive.
    weight.grad, weight.data = None, values.new_empty(0, dtype=torch.complex64)
    weight.data = values.detach().contiguous()
