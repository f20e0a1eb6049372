"""Finds the annotation files of a folder, and the split that each stands for."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.folders import walk
from hf_multiloss.data.layouts import READERS, read_rows
from hf_multiloss.data.rows import NotCaptionsError, Row, listing
from hf_multiloss.data.splits import split_mentioned

# COCO's other annotations hold no captions, and take gigabytes to parse.
_OTHER_COCO_FILES = ("instances_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")


class Annotations(NamedTuple):
    file: Path
    split: str | None  # From the names of the file and its folders.
    rows: list[Row]


def read_annotations(source: Path) -> list[Annotations]:
    """Reads the file `source`, or all the annotation files that make up the folder `source`."""
    if not source.is_dir():
        return [Annotations(source, split_mentioned(source.name), read_rows(source))]
    found, passed_over = [], []
    for file in _candidates(source):
        split = _split_of(file.relative_to(source))
        try:
            found.append(Annotations(file, split, read_rows(file)))
        except NotCaptionsError as error:
            passed_over.append((file, split, error))
    if not found:
        raise _nothing_found(source, [error for _, _, error in passed_over])
    covered = {annotations.split for annotations in found}
    for file, split, reason in passed_over:
        # Passing over these would lose a part of the dataset without a word.
        lost_split = split is not None and not covered & {split, None}
        if lost_split or (_is_metadata(file) and all(other.file.parent != file.parent for other in found)):
            raise reason
    _refuse_rivals(source, found)
    return found


def is_annotation_folder(folder: Path) -> bool:
    return re.fullmatch("annotations?|anns?|captions?|labels?|metadata", folder.name.lower()) is not None


def _candidates(top: Path) -> Iterator[Path]:
    for folder, names in walk(top):
        any_name = folder == top or is_annotation_folder(folder) or split_mentioned(folder.name)
        for name in names:
            if name.lower().endswith(tuple(READERS)) and not name.startswith(_OTHER_COCO_FILES):
                file = folder / name
                if any_name or _is_metadata(file):
                    yield file


def _is_metadata(file: Path) -> bool:
    return file.stem.lower() == "metadata" and file.suffix.lower() != ".json"


def _split_of(relative: Path) -> str | None:
    return next(filter(None, map(split_mentioned, reversed(relative.parts))), None)


def _nothing_found(folder: Path, reasons: list[NotCaptionsError]) -> InputError:
    if len(reasons) == 1:
        return reasons[0]
    message = (
        f"{folder}: no captions found. Add a metadata.csv with the columns file_name and caption, "
        "or give a Karpathy or COCO JSON file."
    )
    return InputError(f"{message} Passed over:\n{listing(reasons)}" if reasons else message)


def _refuse_rivals(folder: Path, found: list[Annotations]) -> None:
    """Files add up to one dataset if each has a split of its own, or is the metadata of its own folder."""
    splits = {annotations.split for annotations in found}
    homes = {annotations.file.parent for annotations in found if _is_metadata(annotations.file)}
    own_folders = len(homes) == len(found) and all(homes.isdisjoint(home.parents) for home in homes)
    if (None in splits and len(splits) > 1) or not (len(splits) == len(found) or own_folders):
        raise InputError(
            f"{folder}: more than one file could hold the captions:\n"
            f"{listing(annotations.file for annotations in found)}\n"
            "Give the one you mean in place of the folder, or keep one per split, named train, val or test."
        )
