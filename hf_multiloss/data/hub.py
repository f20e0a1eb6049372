"""Reads a Hub dataset into records whose images stay undecoded in the `datasets` cache."""

import hashlib
from pathlib import Path
from typing import Any

import datasets
from datasets import ClassLabel, Dataset, DatasetDict, Image

from hf_multiloss.data.columns import Columns, find_columns
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.rows import Records
from hf_multiloss.data.splits import split_mentioned
from hf_multiloss.data.storage import to_dataset


def load_from_hub(name: str) -> DatasetDict:
    parts = _download(name)
    columns = _columns_of(name, next(iter(parts.values())))
    parts = parts.cast_column(columns.image, Image(decode=False))
    records, image_ids = Records(), []
    for part_name, part in parts.items():
        split = split_mentioned(part_name) or ("train" if len(parts) == 1 else part_name)
        features = part.features
        for index, stored in enumerate(part.select_columns(columns.names)):
            cells = {column: _named(value, features[column]) for column, value in stored.items()}
            image = cells[columns.image] or {}
            row = columns.read(f"{name}, {part_name}[{index}]", {**cells, columns.image: image.get("path")})
            image_ids.append(_content_hash(image))
            if not image_ids[-1]:
                records.report(row, "no image")
            records.add(row, image_ids[-1], split)
    images = datasets.concatenate_datasets(list(parts.values())).select_columns(columns.image)
    if columns.image != "image":
        images = images.rename_column(columns.image, "image")
    by_split = records.texts_by_split(name)
    return DatasetDict({split: _with_texts(images, image_ids, found) for split, found in by_split.items()})


def _download(name: str) -> DatasetDict:
    try:
        return datasets.load_dataset(name)
    except Exception as error:  # The Hub client, the network and every file format have errors of their own.
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise InputError(
            f"{name}: no such file or folder, and it could not be loaded as a Hub dataset ({reason}). "
            "Check the path or the name, the connection and, for a private dataset, `hf auth login`."
        ) from error


def _columns_of(name: str, part: Dataset) -> Columns:
    images = [column for column, feature in part.features.items() if isinstance(feature, Image)]
    if not images:
        raise InputError(
            f"{name}: none of the columns ({', '.join(part.column_names)}) holds images. "
            "Download the images, and give their folder with a metadata.csv."
        )
    return find_columns(name, part.column_names, images)


def _named(value: Any, feature: Any) -> Any:
    """Class numbers as their names. A hidden class, -1, has none."""
    if isinstance(value, list):
        return [_named(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(feature, ClassLabel) and value is not None:
        return feature.int2str(value) if value >= 0 else None
    return value


def _content_hash(image: dict[str, Any]) -> str:
    """Stored images have no name to rely on, so equal bytes make one image. Empty if there is none."""
    content = image.get("bytes")
    if not content and image.get("path") and Path(image["path"]).is_file():
        content = Path(image["path"]).read_bytes()
    return hashlib.sha256(content).hexdigest()[:32] if content else ""


def _with_texts(images: Dataset, image_ids: list[str], texts: dict[str, dict[str, Any]]) -> Dataset:
    """One record for each image in `texts`, from the rows of `images`, which `image_ids` names."""
    row_of = {image_id: row for row, image_id in enumerate(image_ids)}
    chosen = {row_of[image_id]: {**texts[image_id], "image_id": image_id} for image_id in texts}
    beside = to_dataset([chosen.get(row, {}) for row in range(len(images))])
    # Join, then select: the other order would write a copy of every image.
    return datasets.concatenate_datasets([images, beside], axis=1).select(list(chosen), keep_in_memory=True)
