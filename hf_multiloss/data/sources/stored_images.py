"""Reads tables that hold their images, as `datasets` keeps them. The images stay where they are."""

from collections.abc import Iterator, Mapping
from typing import Any

from datasets import ClassLabel, Dataset, Image, concatenate_datasets

from hf_multiloss.data.arrow import each_row, with_columns
from hf_multiloss.data.images import content_id
from hf_multiloss.data.layouts.columns import Columns, find_columns
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.rows import FAULT, Row, RowMerger
from hf_multiloss.data.splits import split_mentioned

NO_IMAGE = "no image"


def holds_images(feature: Any) -> bool:
    if isinstance(feature, dict):
        return feature.keys() == {"bytes", "path"}
    return isinstance(feature, Image) or getattr(feature, "dtype", None) in ("binary", "large_binary")


def columns_of(source: object, features: Mapping[str, Any], options: DataOptions) -> Columns:
    images = [name for name, feature in features.items() if holds_images(feature)]
    # A column of bytes may be anything, so a column that `datasets` calls images comes first.
    certain = [name for name in images if isinstance(features[name], Image)]
    return find_columns(source, [name for name in features if name != FAULT], options, certain or images)


def split_of_part(name: str, parts: Mapping[str, object]) -> str:
    return split_mentioned(name) or ("train" if len(parts) == 1 else name)


def read_row(place: str, cells: Mapping[str, Any], columns: Columns, features: Mapping[str, Any]) -> Row:
    named = {name: _named(cells.get(name), features.get(name)) for name in (*columns.names, FAULT)}
    return columns.read(place, named)


def rows_of(place: str, part: Dataset, columns: Columns) -> Iterator[tuple[Row, Any]]:
    """Yields each row, and its image as it is stored."""
    features = part.features
    wanted = part.select_columns([name for name in (*columns.names, FAULT) if name in features])
    for index, cells in enumerate(each_row(wanted)):
        yield read_row(f"{place}[{index}]", cells, columns, features), cells[columns.image]


def read_stored(
    source: object, parts: Mapping[str, Dataset], columns_of_part: Mapping[str, Columns], merger: RowMerger
) -> dict[str, Dataset]:
    tables, row_of, start = [], {}, 0
    for name, part in parts.items():
        columns = columns_of_part[name]
        part = part.cast_column(columns.image, Image(decode=False))
        for index, (row, image) in enumerate(rows_of(f"{source}, {name}", part, columns), start):
            image_id = content_id(image)
            row_of[image_id] = index
            merger.add(row, image_id, split_of_part(name, parts), None if image_id else NO_IMAGE)
        table = part.select_columns(columns.image).with_format(None)
        tables.append(table if columns.image == "image" else table.rename_column(columns.image, "image"))
        start += len(part)
    images = concatenate_datasets(tables)
    return {
        split: with_columns(
            images.select([row_of[image_id] for image_id in texts], keep_in_memory=True),
            [{**record, "image_id": image_id} for image_id, record in texts.items()],
        )
        for split, texts in merger.texts_by_split(source).items()
    }


def _named(value: Any, feature: Any) -> Any:
    """Class numbers as their names. A hidden class, -1, has none."""
    if isinstance(value, list):
        return [_named(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(feature, ClassLabel) and value is not None:
        return feature.int2str(value) if value >= 0 else None
    return value
