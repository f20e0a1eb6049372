"""Stores records as a `Dataset`, with the same column types for every source, and copies no image."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow
from datasets import Dataset, DatasetInfo, Features, Image, List, Value, concatenate_datasets

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.records import has_image_paths
from hf_multiloss.data.rows import PLACES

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
    "concepts": List(_TEXT),
    "image_id": _TEXT,
    **dict.fromkeys(PLACES.values(), List(_TEXT)),
}


def to_dataset(records: Sequence[dict[str, Any]]) -> Dataset:
    """A key that only some of the records have is None in the others."""
    keys = {key for record in records for key in record}
    features = Features({key: feature for key, feature in _FEATURES.items() if key in keys})
    for key in sorted(keys - _FEATURES.keys()):
        try:
            features |= Features.from_arrow_schema(
                pyarrow.table({key: [one.get(key) for one in records]}).schema
            )
        except pyarrow.ArrowException as error:
            raise InputError(
                f'The column "{key}" mixes numbers, texts or lists. Make it all one kind.'
            ) from error
    if records and isinstance(records[0].get("image"), dict):
        features["image"] = Image(decode=False)
    # `Dataset.from_dict` goes over every value in Python, and copies the table to take its fingerprint.
    table, digest = pyarrow.Table.from_pylist(records, features.arrow_schema), hashlib.sha256()
    for chunk in (chunk for column in table.columns for chunk in column.chunks):
        for buffer in filter(None, chunk.buffers()):
            digest.update(buffer)
    return Dataset(table, DatasetInfo(features=features), fingerprint=digest.hexdigest()[:16])


def with_columns(records: Dataset, values: Sequence[dict[str, Any]]) -> Dataset:
    """Each record with the keys of its entry in `values`, in place of those that it had."""
    # `add_column` first writes a selection out, images and all. So join the whole table, and select again.
    # `datasets` has no public way to a selection's rows, nor to a fingerprint without hashing the images.
    whole = Dataset(records.data, info=records.info.copy(), fingerprint=records._fingerprint)
    rows = range(len(records)) if records._indices is None else records._indices.column(0).to_pylist()
    value_of = dict(zip(rows, values, strict=True))
    beside = to_dataset([value_of.get(row, {}) for row in range(len(whole))])
    joined = concatenate_datasets([without(whole, beside.column_names), beside], axis=1)
    in_order = joined.select_columns(list(dict.fromkeys([*records.column_names, *beside.column_names])))
    return in_order.select(rows, keep_in_memory=True)


def without(records: Dataset, columns: Iterable[str]) -> Dataset:
    unwanted = set(columns)
    return records.select_columns([name for name in records.column_names if name not in unwanted])


def without_places(records: Dataset) -> Dataset:
    return without(records, PLACES.values())


def each_row(table: Dataset) -> Iterator[dict[str, Any]]:
    """As `iter(table)`, which is several times slower. Stored images are read a few at a time."""
    is_light = "image" not in table.column_names or has_image_paths(table)
    for batch in table.with_format("arrow").iter(1000 if is_light else 50):
        yield from batch.to_pylist()
