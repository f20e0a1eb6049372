"""Finds the annotation files of a folder, and the split that each stands for."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from string import digits
from typing import NamedTuple

from hf_multiloss.common.errors import InputError, listing
from hf_multiloss.common.folders import walk
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.layouts.detect import READERS, is_annotation_text, read_rows
from hf_multiloss.data.layouts.vqa import partner_of
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.rows import NoAnswersError, NoColumnError, NotAnnotationsError, Row
from hf_multiloss.data.splits import split_called, split_mentioned

# COCO's other annotations hold no captions, and take gigabytes to parse.
_OTHER_COCO_FILES = ("instances_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_SHARD = re.compile(r"\d+-of-\d+[^/\\]*$")


class NothingFoundError(NotAnnotationsError):
    """A folder without annotation files."""

    has_tables = False


class Annotations(NamedTuple):
    file: Path
    home: Path  # Where the search for its images starts.
    split: str | None  # From the names of the file and its folders.
    rows: list[Row]


def read_annotations(source: Path, options: DataOptions) -> list[Annotations]:
    """Reads the file `source`, or all the annotation files that make up the folder `source`."""
    if not source.is_dir():
        return [Annotations(source, source.parent, split_of(source, source), read_rows(source, options))]
    found, passed_over, other_halves = [], {}, set()
    for file in candidates(source, tuple(READERS)):
        if file in other_halves or (file.suffix.lower() == ".txt" and not is_annotation_text(file, options)):
            continue
        try:
            rows = read_rows(file, options)
        except NotAnnotationsError as error:
            passed_over[file] = error
            continue
        found.append(Annotations(file, file.parent, split_of(file, source), rows))
        if rows and rows[0].questions:
            other_halves.add(partner_of(file))
    if not found:
        raise _nothing_found(source, list(passed_over.values()))
    _refuse_lost_parts(source, found, passed_over)
    _refuse_rivals(source, found)
    _refuse_mixed_tasks(source, found)
    return found


def is_annotation_folder(folder: Path) -> bool:
    names = "annotations?|anns?|captions?|questions|labels?|metadata|flickr8k_text"
    return re.fullmatch(names, folder.name.lower()) is not None


def is_searched(folder: Path) -> bool:
    """Whether a file of any name in this part of a dataset is taken for its annotations."""
    return is_annotation_folder(folder) or split_called(folder.name.rstrip(digits)) is not None


def dataset_root(source: Path) -> Path:
    """The same folder whether the user names the dataset, one of its parts or an annotation file."""
    folder = source if source.is_dir() else source.parent
    return folder.parent if is_annotation_folder(folder) or split_called(folder.name) else folder


def candidates(source: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """The file `source`, or those of the folder that lie where annotations are kept."""
    if not source.is_dir() and source.name.lower().endswith(suffixes):
        yield source
    for folder, names in walk(source):
        # Elsewhere only metadata counts: a run's predictions, kept beside the data, look like captions.
        any_name = folder == source or is_searched(folder)
        images = (name for name in names if name.lower().endswith(IMAGE_SUFFIXES))
        sidecars = {f"{stem}.txt" for name in images if any_name for stem in (name, name.rpartition(".")[0])}
        for name in names:
            if name.lower().endswith(suffixes) and not (
                name.startswith(_OTHER_COCO_FILES) or name in sidecars
            ):
                file = folder / name
                if (
                    any_name
                    or _is_metadata(file)
                    or (folder == source / "data" and file.suffix == ".parquet")
                ):
                    yield file


def split_of(file: Path, source: Path) -> str | None:
    """The split that the file's name mentions, or else that of its nearest folder inside `source`."""
    names = file.relative_to(source).parts or [file.name]
    return next(filter(None, map(split_mentioned, reversed(names))), None)


def _is_metadata(file: Path) -> bool:
    return file.stem.lower() == "metadata" and file.suffix.lower() != ".json"


def _nothing_found(folder: Path, reasons: list[NotAnnotationsError]) -> NothingFoundError:
    message = (
        f"{folder}: no captions or questions found. Add a metadata.csv with the columns file_name and "
        "caption (or question and answer) or a .txt file beside each image, or give a Karpathy, COCO or VQA "
        "JSON file."
    )
    if reasons:
        message = str(reasons[0]) if len(reasons) == 1 else f"{message} Passed over:\n{listing(reasons)}"
    error = NothingFoundError(message)
    error.has_tables = any(isinstance(reason, NoColumnError) for reason in reasons)
    return error


def _refuse_lost_parts(
    folder: Path, found: list[Annotations], passed_over: dict[Path, NotAnnotationsError]
) -> None:
    """A file may be passed over unless its name promises a part of the data that no other file gives."""
    homes = {part.file.parent for part in found}
    stated = {row.split or part.split or "train" for part in found for row in part.rows}
    splits = set(map(split_called, stated))
    for file, reason in passed_over.items():
        split = split_of(file, folder) or ("train" if "caption" in file.name.lower() else None)
        promised = (split and split not in splits) or (_is_metadata(file) and file.parent not in homes)
        if isinstance(reason, NoAnswersError) and (split == "test" or not promised):
            warnings.warn(f"{file}: not used, since its questions have no answers.", stacklevel=2)
        elif promised:
            raise InputError(f"{reason} To do without this file, move it out of {folder}.")


def _refuse_rivals(folder: Path, found: list[Annotations]) -> None:
    """Files add up to one dataset if each has a split of its own, or is the metadata of its own folder."""
    # The shards of one table, such as train-00000-of-00002.parquet, count as one file.
    found = list({_SHARD.sub("", str(annotations.file)): annotations for annotations in found}.values())
    splits = {annotations.split for annotations in found}
    homes = {annotations.file.parent for annotations in found if _is_metadata(annotations.file)}
    own_folders = len(homes) == len(found) and all(homes.isdisjoint(home.parents) for home in homes)
    if (None in splits and len(splits) > 1) or not (len(splits) == len(found) or own_folders):
        raise InputError(
            f"{folder}: more than one file could hold the annotations:\n"
            f"{listing(annotations.file for annotations in found)}\n"
            "Give the one you mean in place of the folder, or keep one per split, named train, val or test."
        )


def _refuse_mixed_tasks(folder: Path, found: list[Annotations]) -> None:
    """Every record of a dataset has the same keys."""
    file_with = {_texts_of(row): part.file for part in found for row in part.rows[:1]}
    if len(file_with) > 1:
        raise InputError(
            f"{folder}: its files hold different kinds of text:\n"
            f"{listing(f'{file}: {texts}' for texts, file in file_with.items())}\n"
            "Give them the same columns, or give the one you mean in place of the folder."
        )


def _texts_of(row: Row) -> str:
    texts = {"captions": row.captions, "questions": row.questions}
    return " and ".join(name for name, value in texts.items() if value is not None)
