"""Gives records their labels from a table."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import user_path
from hf_multiloss.data.arrow import each_row, with_columns
from hf_multiloss.data.bad_records import describe
from hf_multiloss.data.cells import as_category, as_text, one_spelling
from hf_multiloss.data.formats.tables import read_table
from hf_multiloss.data.layouts.columns import NAMES, columns_like, header_score, only_column
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.records import has_image_paths
from hf_multiloss.data.rows import FAULT, Row
from hf_multiloss.data.sources.image_files import portable_names


class _Image(NamedTuple):
    id: str
    path: str


def add_labels(data: Mapping[str, Dataset], file: str | os.PathLike[str]) -> dict[str, Dataset]:
    """Returns the splits with a `label` from `file`, a table of image and label, in place of any they had.

    A name may have fewer folders in front than the `image_id`, or more. Rows for other images are ignored.
    Images without a label or with several, and names that fit several images, raise one `InputError`.
    """
    path = user_path(file)
    images_of = {split: _images(records) for split, records in data.items()}
    images = list(dict.fromkeys(image for images in images_of.values() for image in images))
    rows = list(_read_labels(path))
    spelling = one_spelling(str(row.label) for row in rows)
    rows = [row._replace(label=spelling.get(str(row.label), row.label)) for row in rows]
    rows_of, problems = _match(rows, images, path.parent.resolve())
    label_of = {}
    for image in images:
        places = {row.label: row.place for row in rows_of.get(image, [])}
        if len(places) == 1:
            (label_of[image],) = places
        elif places:
            stated = " and ".join(f'"{label}" ({place})' for label, place in places.items())
            problems.append(f'"{image.id}" has the labels {stated}')
        else:
            problems.append(f'no label for "{image.id}"')
    if problems:
        advice = "Give each image one label, and its folder too where names repeat."
        raise InputError(f"{describe(path, problems)}\n{advice}")
    return {
        split: with_columns(records, [{"label": label_of[image]} for image in images_of[split]])
        for split, records in data.items()
    }


def _read_labels(file: Path) -> Iterator[Row]:
    names, rows = read_table(file, partial(header_score, options=DataOptions()))
    image = only_column(file, "image", columns_like((*NAMES["image"], "imageid"), names), names, flag=False)
    label = only_column(file, "label", columns_like(NAMES["label"], names), names, flag=False)
    for place, cells in rows:
        if FAULT in cells:
            raise InputError(f"{place}: {cells[FAULT]}.")
        row = Row(place, as_text(cells.get(image)), label=as_category(cells.get(label)))
        if row.image and row.label:
            yield row


def _images(records: Dataset) -> list[_Image]:
    """Names the image of each record without decoding it."""
    if has_image_paths(records):
        paths = records["image"][:]
    else:
        paths = [row["image"]["path"] for row in each_row(records.select_columns("image"))]
    ids = records["image_id"][:] if "image_id" in records.column_names else paths
    return [_Image(as_text(key), as_text(path)) for key, path in zip(ids, paths, strict=True)]


def _match(rows: list[Row], images: list[_Image], folder: Path) -> tuple[dict[_Image, list[Row]], list[str]]:
    """Returns the rows of each image, and a problem for each name that fits several."""
    whole, by_ending = defaultdict(set), defaultdict(set)
    for image in images:
        for name in image:
            whole[_plain(name)].add(image)
        for ending in _endings(_plain(image.id)):
            by_ending[ending].add(image)
    rows_of: dict[_Image, list[Row]] = defaultdict(list)
    rows_with_more_folders: dict[_Image, list[Row]] = defaultdict(list)
    problems = []
    portable = portable_names(row.image for row in rows)
    for row in rows:
        name = _plain(portable[row.image])
        fits = whole.get(_plain(posixpath.join(folder, name))) or whole.get(name) or by_ending.get(name)
        found = fits or next((whole[ending] for ending in _endings(name) if ending in whole), set())
        if len(found) > 1:
            ids = sorted({image.id for image in found})
            ids = ids if ids[1:] else sorted(image.path for image in found)  # joined sets may share an id
            problems.append(f'{row.place}: "{row.image}" could be "{ids[0]}" or "{ids[1]}"')
            continue
        for image in found:
            (rows_of if fits else rows_with_more_folders)[image].append(row)
    # "old/1.jpg" may be another image, so it stands for "1.jpg" only where no row fits better.
    return rows_with_more_folders | rows_of, problems


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def _endings(name: str) -> Iterable[str]:
    """The name less its first folder, less its first two, and so on."""
    parts = name.split("/")
    return ("/".join(parts[start:]) for start in range(1, len(parts)))
