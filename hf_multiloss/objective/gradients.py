"""Changing a gradient without changing a value."""

from torch import Tensor


def with_gradient_of(value: Tensor, source: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """Exactly `value`, with `scale` times its gradient sent to `source`."""
    return value.detach() + (source - source.detach()) * scale
