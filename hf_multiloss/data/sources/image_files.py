"""Finds the image files that annotations name, and makes a record of each."""

import os
import unicodedata
import warnings
from collections.abc import Iterable
from functools import cache
from itertools import islice, takewhile
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from datasets import Dataset

from hf_multiloss.common.errors import InputError, listing
from hf_multiloss.common.folders import user_path, walk
from hf_multiloss.data.arrow import to_dataset
from hf_multiloss.data.cells import LONE_SURROGATE
from hf_multiloss.data.rows import RowMerger
from hf_multiloss.data.sources.annotation_files import Annotations, is_annotation_folder
from hf_multiloss.data.sources.image_index import ImageIndex
from hf_multiloss.data.splits import SPLITS, split_called, split_mentioned

NAMES_TRIED = 50


class Located(NamedTuple):
    folder: Path  # that the names start from
    paths: dict[str, str]  # absolute, of each name that fits one file
    unclear: dict[str, list[str]]  # of each that fits several


def read_files(
    source: object, found: list[Annotations], root: Path, image_folder: str | None, merger: RowMerger
) -> dict[str, Dataset]:
    """The records of each split. An `image_id` is the path from `root`."""
    given = None if image_folder is None else user_path(image_folder).resolve()
    if given and not given.is_dir():
        raise InputError(f'--image_folder: no such folder "{image_folder}". Check the path.')
    image_ids, index_of = {}, cache(ImageIndex)
    for annotations in found:
        tops = [given] if given else dict.fromkeys([annotations.home, root])
        folder, paths, unclear = _locate(annotations, given, list(map(index_of, tops)))
        _add_rows(merger, annotations, folder, paths, unclear)
        start = given if given and not given.is_relative_to(root) else root
        image_ids.update({path: _image_id(name, path, start) for name, path in paths.items()})
        annotations.rows.clear()  # They take as much memory as the records.
    by_split = merger.texts_by_split(source)
    return {
        split: to_dataset(
            [{"image": path, **texts, "image_id": image_ids[path]} for path, texts in by_split[split].items()]
        )
        for split in dict.fromkeys([*SPLITS, *by_split])
        if split in by_split
    }


def _add_rows(
    merger: RowMerger,
    annotations: Annotations,
    folder: Path,
    paths: dict[str, str],
    unclear: dict[str, list[str]],
) -> None:
    inside, rows = f"{folder}{os.sep}", annotations.rows
    hint = "" if paths else " (--image_folder names another folder)"
    # Where no image at all is found, the rows are rarely at fault.
    names = set() if paths or unclear else {row.image for row in rows if row.image}
    if len(names) > 1 and not all(row.is_blank() for row in rows):
        absent = f'none of its {len(names):,} images, such as "{min(names):.300}", is under {inside}{hint}'
        merger.refuse_all(len(rows), f"{annotations.file}: {absent}")
        return
    splits = {path: annotations.split or _split_of_image(path, inside) for path in paths.values()}
    for row in annotations.rows:
        if (path := paths.get(row.image)) and LONE_SURROGATE.search(path):
            merger.add(row, "", "", f"the name {path!a} is not UTF-8. Rename the file or its folder")
        elif path:
            merger.add(row, path, splits[path])
        elif files := unclear.get(row.image):
            merger.add(row, "", "", f'"{row.image}" could be {files[0]} or {files[1]}. Give its path')
        else:
            fault = (
                f'no file "{row.image:.300}" under {inside}{hint}' if row.image else "no image file is named"
            )
            merger.add(row, "", annotations.split or "", fault)


def _split_of_image(path: str, inside: str) -> str:
    """One table may list the images of `train/` and `test/`."""
    if not path.startswith(inside):
        return "train"
    folders = path.removeprefix(inside).replace(os.sep, "/").split("/")[:-1]
    return next(filter(None, map(split_called, folders)), "train")


def _image_id(name: str, path: str, root: Path) -> str:
    """The path from the dataset's root, unless the image lies at a fixed place outside it."""
    inside = f"{root}{os.sep}"  # `relpath` would take a sixth of a load's time
    relative = (
        path.removeprefix(inside) if path.startswith(inside) else os.path.relpath(path, root)
    ).replace(os.sep, "/")
    return path if relative.startswith("../") and Path(name).is_absolute() else relative


def _locate(annotations: Annotations, given: Path | None, indexes: list[ImageIndex]) -> Located:
    """One folder serves the whole file, so that a missing image is never replaced by a namesake elsewhere.

    Only if none does, or every name fits exactly one file somewhere, are the names looked up one by one.
    """
    stated = dict.fromkeys(row.image for row in annotations.rows if row.image)
    names = portable_names(stated)
    folder, *rivals = _image_folders(annotations, list(names.values()), given)
    paths = {name: path for name, portable in names.items() if (path := _find(folder, portable))}
    is_settled = paths and (len(paths) == len(names) or folder == indexes[0].top)
    for index in () if is_settled and not rivals else indexes:
        fits = index.find(stated, annotations.split)
        unique = {name: files[0] for name, files in fits.items() if len(files) == 1}
        if len(unique) == len(stated) or (fits and not paths):
            for name, path in islice(unique.items(), 1):
                warnings.warn(f'{annotations.file}: "{name}" is taken for {path}, and so on.', stacklevel=2)
            return Located(index.top, unique, {name: files for name, files in fits.items() if files[1:]})
    if rivals:
        raise InputError(
            f"{annotations.file}: its images could be those in any of:\n{listing([folder, *rivals])}\n"
            "Name the one you mean with --image_folder."
        )
    return Located(folder, paths, {})


def portable_names(names: Iterable[str]) -> dict[str, str]:
    """Maps names to ones with forward slashes, less the folder that they had on a Windows machine."""
    portable = {name: name.replace("\\", "/") for name in names}
    if os.name != "nt" and portable and all(PureWindowsPath(name).drive for name in portable):
        folders = zip(*(path.split("/")[:-1] for path in portable.values()), strict=False)
        shared = sum(len(one[0]) + 1 for one in takewhile(lambda one: len(set(one)) == 1, folders))
        return {name: path[shared:] for name, path in portable.items()}
    return portable


def _image_folders(annotations: Annotations, names: list[str], given: Path | None) -> list[Path]:
    """Those that hold the most of the names."""
    home = given or annotations.home
    tried = names[:: len(names) // NAMES_TRIED + 1]
    if _count_in(home, tried) > len(tried) / 2:
        return [home]
    top = home.parent if is_annotation_folder(home) and not given else home
    counts = {folder: _count_in(folder, tried) for folder in _folders_for(annotations.split, top)}
    most = max(counts.values(), default=0)
    if most == 0:
        return [home.parent if not given and _count_in(home.parent, tried) else top]
    best = [folder for folder, count in counts.items() if count == most]
    return [home] if home in best else best


def _folders_for(split: str | None, top: Path) -> list[Path]:
    """`top` and the folders under it, less those of other splits if this split has one of its own."""
    split_of = {folder: split_mentioned(str(folder.relative_to(top))) for folder, _ in walk(top)}
    if split is None or split not in split_of.values():
        return list(split_of)
    return [folder for folder, mentioned in split_of.items() if mentioned in (split, None)]


def _count_in(folder: Path, names: list[str]) -> int:
    return sum(_find(folder, name) is not None for name in names)


def _find(folder: Path, name: str) -> str | None:
    # macOS writes an accent as a character of its own; other systems tell the two spellings apart.
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        # `os.path` is several times as fast as `Path`, and does not raise on a name that is too long.
        path = os.path.normpath(os.path.join(folder, spelling))  # noqa: PTH118
        if os.path.isfile(path):  # noqa: PTH113
            return path
    return None
