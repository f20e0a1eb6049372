"""Labels as integers in a batch, and back to the model's classes."""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from hf_multiloss.data.keys import stable_key
from hf_multiloss.data.records import Record, label_of

NO_LABEL = -1


def label_key(record: Record) -> int:
    label = label_of(record)
    return NO_LABEL if label is None else label if isinstance(label, int) else stable_key(label)


def class_numbers(label_keys: Tensor, classes: Sequence[str]) -> Tensor:
    """Each label's place among `classes`, or -1."""
    places = _places_of(tuple(classes))
    numbers = [key if key < len(classes) else places.get(key, NO_LABEL) for key in label_keys.tolist()]
    return label_keys.new_tensor(numbers)


@lru_cache(maxsize=4)
def _places_of(classes: tuple[str, ...]) -> dict[int, int]:
    return {stable_key(name): place for place, name in enumerate(classes)}
