"""Makes records of a `datasets` object that is passed straight to the trainer."""

import sys
from typing import Any

from hf_multiloss.data.options import DataOptions

NAME = "The dataset"


def as_records(dataset: Any, skip_bad_records: bool = False) -> Any:
    """Recognises the usual columns of a `Dataset` or an `IterableDataset`, and leaves its images undecoded.

    Rows of one image merge, except in a stream. Data that is already in record form keeps all its columns.
    Anything else, such as a list or a `Dataset` with a transform, is returned as it is.
    """
    # Whoever made such an object has imported the library. The trainer must work without it.
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(dataset, datasets.IterableDataset):
        return _from_stream(dataset)
    if datasets and isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
        return _from_table(dataset, skip_bad_records)
    return dataset


def _from_table(table: Any, skip_bad_records: bool) -> Any:
    from datasets import Image, concatenate_datasets

    from hf_multiloss.data.load import read_parts

    if table.format["type"] is not None:
        table = table.with_format(None)
    if not len(table):
        return table
    if "image" in table.column_names and _has_record_texts(table.remove_columns("image")[0]):
        return table.cast_column("image", Image(decode=False)) if _decodes(table) else table
    # The caller has chosen the rows, so a split column has no say.
    table = table.select_columns([name for name in table.column_names if name.lower() != "split"])
    data = read_parts(NAME, {"rows": table}, DataOptions(image_folder=".")).accept(skip_bad_records)
    return data["train"] if len(data) == 1 and "train" in data else concatenate_datasets(list(data.values()))


def _from_stream(stream: Any) -> Any:
    from hf_multiloss.data.sources.streams import stream_records, undecoded

    plain = undecoded(stream) if _decodes(stream) else stream
    first = next(iter(plain), None)
    if first is None or ("image" in first and _has_record_texts(first)):
        return plain
    return stream_records(NAME, stream, DataOptions())


def _has_record_texts(row: dict[str, Any]) -> bool:
    return isinstance(row.get("captions"), list) or (
        isinstance(questions := row.get("questions"), list)
        and all(isinstance(one, dict) for one in questions)
    )


def _decodes(dataset: Any) -> bool:
    return getattr((dataset.features or {}).get("image"), "decode", False)
