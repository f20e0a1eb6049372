"""Loads a file, a folder or a Hub dataset as records, one per image. `read_source` has the whole way."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from hf_multiloss.common.errors import InputError, counted
from hf_multiloss.common.folders import user_path
from hf_multiloss.data.arrow import without_places
from hf_multiloss.data.bad_records import describe, skip_or_refuse
from hf_multiloss.data.layouts.detect import READERS
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.rows import RowMerger
from hf_multiloss.data.sources.annotation_files import (
    Annotations,
    FolderSearch,
    dataset_root,
    read_annotation_file,
)
from hf_multiloss.data.sources.archives import unpacked
from hf_multiloss.data.sources.datasets import (
    columns_of,
    holds_images,
    open_hub,
    open_parquet,
    open_saved,
    read_stored,
    rows_of,
    split_of_part,
)
from hf_multiloss.data.sources.image_files import read_files
from hf_multiloss.data.sources.plain_folders import PlainFolder
from hf_multiloss.data.sources.streams import features_of, stream_splits
from hf_multiloss.data.sources.webdataset import SUFFIXES, open_shards
from hf_multiloss.data.splits import SPLITS, split_for

Source = str | os.PathLike[str]


class Reading(NamedTuple):
    """The sound rows of a source as records that know their places, and what is wrong with the others."""

    source: object
    data: dict[str, Dataset]
    problems: list[str]
    bad_rows: int
    layouts: Sequence[str] = ()  # how each file or part was read, in words

    def accept(self, skip_bad_records: bool) -> DatasetDict:
        if self.problems:
            described = describe(self.source, self.problems)
            skip_or_refuse(described, skip_bad_records, None if self.data else "No row is usable")
            warnings.warn(f"Left out {counted(self.bad_rows, 'row')}. {described}", stacklevel=3)
        return DatasetDict({split: without_places(records) for split, records in self.data.items()})


def load_image_text(
    source: Source, *, streaming: bool = False, skip_bad_records: bool = False, **options: Any
) -> DatasetDict | IterableDatasetDict:
    """Returns one record per image under `train`, `validation` and `test`.

    A record has `image` and `image_id`, and any `captions`, `questions`, `label` and `concepts` of the
    source. `source` is an annotation file, its folder or zip, or the `owner/name` of a Hub dataset. Only the
    splits that it has are returned; if it names none, all is `train`. No image is decoded. Missing images and
    empty texts raise one `InputError` that lists them, or with `skip_bad_records` are left out with a
    warning.

    With `streaming`, a Hub dataset, WebDataset shards and Parquet files of images are read as they are
    used, and each of their rows is a record. The `options` are `image_column`, `caption_column`,
    `question_column`, `answer_column`, `label_column`, `extra_columns`, `image_folder`,
    `train_split`, `validation_split`, `test_split` and `dataset_config_name`.
    """
    found = read_source(source, DataOptions(**options), streaming)
    if not isinstance(found, Reading):
        return found
    data = found.accept(skip_bad_records)
    if streaming:
        return IterableDatasetDict({split: records.to_iterable_dataset() for split, records in data.items()})
    return data


def read_source(source: Source, options: DataOptions, streaming: bool = False) -> Any:
    """Gives a `Reading`, or streams if `streaming` and the source can be streamed."""
    # The source: a place on the disk, or a name on the Hub.
    place = _locate(source)
    if isinstance(place, Path) and place.suffix.lower() == ".zip" and place.is_file():
        place = unpacked(place)
    # Its format: tables that `datasets` reads, or files of ours, which their layout turns into rows.
    found = (_open_path if isinstance(place, Path) else _open_name)(place, options, streaming)
    # The records: the rows, merged by image. A stream's cannot be merged.
    if isinstance(found, list):
        merger = RowMerger()
        data = read_files(place, found, dataset_root(Path(place)), options.image_folder, merger)
        layouts = [f"{part.file}: {part.layout}" for part in found]
        reading = Reading(place, data, merger.problems, merger.bad_rows, layouts)
    elif any(isinstance(part, IterableDataset) for part in found.values()):
        return IterableDatasetDict(_with_chosen_splits(place, stream_splits(place, found, options), options))
    else:
        reading = read_parts(place, found, options)
    return reading._replace(data=reading.data and _with_chosen_splits(place, reading.data, options))


def _with_chosen_splits(source: object, data: dict[str, Any], options: DataOptions) -> dict[str, Any]:
    """A split that an option names leaves its own place, so that no run is scored on what it trained on."""
    chosen = {ours: name if name in data else split_for(name) for ours, name in options.chosen_splits.items()}
    for ours, name in chosen.items():
        if name not in data:
            raise InputError(f'--{ours}_split: {source} has no split "{name}", only {", ".join(data)}.')
        if ours != "train" and name == chosen.get("train"):
            raise InputError(f'--train_split and --{ours}_split are both "{name}". Give two splits.')
    data = {name: part for name, part in data.items() if name not in chosen.values()} | {
        ours: data[name] for ours, name in chosen.items()
    }
    if others := [f'"{name}"' for name in data if name not in SPLITS]:
        warnings.warn(
            f"{source}: a run uses the split {' or '.join(others)} only if --train_split, --validation_split "
            "or --test_split names it.",
            stacklevel=2,
        )
    return data


def read_parts(source: Any, parts: Mapping[str, Dataset], options: DataOptions) -> Reading:
    """Reads `datasets` tables, by the name of their split, that hold images or name image files."""
    merger = RowMerger()
    columns = {name: columns_of(source, part.features, options) for name, part in parts.items()}
    if all(holds_images(part.features[columns[name].image]) for name, part in parts.items()):
        data = read_stored(source, parts, columns, merger)
    else:
        home = source if isinstance(source, Path) else Path(options.image_folder or "").absolute()
        rows = {name: rows_of(f"{source}, {name}", part, columns[name]) for name, part in parts.items()}
        found = [
            Annotations(source, home, split_of_part(name, parts), [row for row, _ in rows[name]])
            for name in parts
        ]
        data = read_files(source, found, home, options.image_folder, merger)
    layouts = [f"{source}, {name}: a table with {found}" for name, found in columns.items()]
    return Reading(source, data, merger.problems, merger.bad_rows, layouts)


def _locate(source: Source) -> Path | str:
    path = user_path(source)
    if os.fspath(source) and path.exists():
        # A linked file's images lie beside the link, as in the Hub cache.
        return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if not is_name or str(source).lower().endswith((*READERS, *SUFFIXES, ".zip")):
        raise InputError(
            f'No such file or folder: "{source}". Give an annotation file, its folder, '
            "or a Hub dataset as owner/name."
        )
    return str(source)


def _open_name(name: Any, options: DataOptions, streaming: bool) -> dict[str, Any]:
    parts = open_hub(name, options.dataset_config_name, streaming)
    first = next(iter(parts.values()))
    features = features_of(first) if streaming else first.features
    if any(map(holds_images, features.values())):
        return parts
    if options.image_folder is None:
        raise InputError(
            f"{name}: none of the columns ({', '.join(features)}) holds images. "
            "Download the images, and give their folder with --image_folder."
        )
    return open_hub(name, options.dataset_config_name) if streaming else parts


def _open_path(path: Any, options: DataOptions, streaming: bool) -> dict[str, Any] | list[Annotations]:
    if saved := open_saved(path):
        return saved
    if path.name.lower().endswith(SUFFIXES) and path.is_file():
        return open_shards(path, streaming)
    if parts := open_parquet(path, streaming):
        return parts
    if not path.is_dir():
        return read_annotation_file(path, options)
    search = FolderSearch(path, options)
    if found := search.usual() or open_shards(path, streaming):
        return found
    plain = PlainFolder(path)
    if found := plain.sidecars() or search.rarer() or plain.mirrored_texts():
        return found
    # The names of folders are the texts only where nothing else could be.
    if not (unread := plain.unread_files()) and not search.has_tables and (found := plain.classes()):
        return found
    raise search.refusal(unread, plain.has_classes and bool(unread))
