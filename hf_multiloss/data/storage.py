"""Stores records as a `Dataset`, with the same column types for every source."""

from collections.abc import Sequence
from typing import Any

from datasets import Dataset, Features, List, Value

_TEXT = Value("string")
_QUESTION = {
    "question": _TEXT,
    "answers": List(_TEXT),
    "weights": List(Value("float64")),
    "votes": Value("int64"),
    "answer_type": _TEXT,
}
_FEATURES = {
    "image": _TEXT,
    "captions": List(_TEXT),
    "questions": List(_QUESTION),
    "label": _TEXT,
    "image_id": _TEXT,
}


def to_dataset(records: Sequence[dict[str, Any]]) -> Dataset:
    """A key that only some of the records have is None in the others."""
    keys = {key for record in records for key in record}
    features = Features({key: feature for key, feature in _FEATURES.items() if key in keys})
    return Dataset.from_dict({key: [record.get(key) for record in records] for key in features}, features)
