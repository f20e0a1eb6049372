"""What `datasets` opens itself: Hub and saved datasets, and Parquet. No image in a table is copied."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet
from datasets import ClassLabel, Dataset, Features, Image, IterableDataset, concatenate_datasets

from hf_multiloss.common.errors import InputError, cause_of
from hf_multiloss.data.arrow import each_row, with_columns
from hf_multiloss.data.images import content_id
from hf_multiloss.data.layouts.columns import Columns, find_columns
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.rows import FAULT, Row, RowMerger
from hf_multiloss.data.sources.annotation_files import candidates, split_of
from hf_multiloss.data.splits import split_mentioned

NO_IMAGE = "no image"


def open_hub(name: str, config: str | None, streaming: bool = False) -> dict[str, Any]:
    advice = (
        "Check the path or the name, --dataset_config_name, the connection and, for a private dataset, "
        "`hf auth login`."
    )
    with _opening(f"{name}: no such file or folder, and it could not be loaded as a Hub dataset", advice):
        return datasets.load_dataset(name, config, streaming=streaming)


def open_saved(folder: Path) -> dict[str, Dataset]:
    """What `save_to_disk` wrote there, if anything."""
    marks = [["dataset_dict.json"], ["dataset_info.json", "state.json"]]
    if not any(all((folder / name).is_file() for name in names) for names in marks):
        return {}
    with _opening(f"{folder}: the saved dataset cannot be opened", "Save or copy it again."):
        saved = datasets.load_from_disk(str(folder))
    return {split_mentioned(folder.name) or "train": saved} if isinstance(saved, Dataset) else saved


def open_parquet(source: Path, streaming: bool) -> dict[str, Any]:
    """The Parquet files that hold images, if any, by split. Those that only name images are plain tables."""
    files = [file for file in candidates(source, (".parquet",)) if _has_images(file)]
    kind = IterableDataset if streaming else Dataset
    with _opening(f"{source}: the Parquet files cannot be read as one dataset", "Give one file or folder."):
        return {
            split: kind.from_parquet([glob.escape(str(file)) for file in shards])
            for split, shards in by_split(files, source).items()
        }


def by_split(files: Iterable[Path], source: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for file in files:
        found.setdefault(split_of(file, source) or "train", []).append(file)
    return found


def _has_images(file: Path) -> bool:
    with _opening(f"{file}: not a Parquet file", "Export or copy it again."):
        table = pyarrow.parquet.ParquetFile(file)
        features = Features.from_arrow_schema(table.schema_arrow)
        columns = [name for name, feature in features.items() if holds_images(feature)]
        first = next(table.iter_batches(1, columns=columns), None) if columns else None
    cells = first.to_pylist()[0].values() if first else ()
    return any(not isinstance(cell, dict) or cell["bytes"] for cell in cells)


@contextmanager
def _opening(failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub client, the network and every file format have errors of their own.
        raise InputError(f"{failure} ({cause_of(error)}). {advice}") from error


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
