"""Running a model with other values for some of its weights."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def standing_in(model: Any, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """An instance attribute hides each parameter from `forward`.

    `functional_call` would replace the parameters themselves, which ZeRO-3's hooks must still find.
    """
    with ExitStack() as undo:
        for name, value in weights.items():
            path, _, attribute = name.rpartition(".")
            attributes = vars(model.get_submodule(path))
            attributes[attribute] = value
            undo.callback(attributes.pop, attribute)
        yield
