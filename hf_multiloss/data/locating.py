"""Finds the image files that an annotation file names."""

import os
import posixpath
import unicodedata
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from hf_multiloss.data.discovery import Annotations, is_annotation_folder
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.folders import walk
from hf_multiloss.data.rows import listing
from hf_multiloss.data.splits import split_mentioned

NAMES_TRIED = 50


def locate_images(annotations: Annotations) -> tuple[Path, dict[str, str]]:
    """Returns the folder that the image names start from, and the absolute path of each that exists.

    One folder serves the whole file, so a missing image is never replaced by a namesake elsewhere.
    """
    names = portable_names(row.image for row in annotations.rows if row.image)
    folder = _image_folder(annotations, list(names.values()))
    return folder, {name: path for name, portable in names.items() if (path := _find(folder, portable))}


def portable_names(names: Iterable[str]) -> dict[str, str]:
    """Maps names to ones with forward slashes, less the folder that they had on a Windows machine."""
    portable = {name: name.replace("\\", "/") for name in names}
    if os.name != "nt" and portable and all(PureWindowsPath(name).drive for name in portable):
        shared = posixpath.commonprefix(list(portable.values())).rfind("/") + 1
        return {name: path[shared:] for name, path in portable.items()}
    return portable


def _image_folder(annotations: Annotations, names: list[str]) -> Path:
    home = annotations.file.parent
    tried = names[:: len(names) // NAMES_TRIED + 1]
    if _count_in(home, tried) > len(tried) / 2:
        return home
    top = home.parent if is_annotation_folder(home) else home
    counts = {folder: _count_in(folder, tried) for folder in _folders_for(annotations.split, top)}
    most = max(counts.values(), default=0)
    if most == 0:
        return home.parent if _count_in(home.parent, tried) else top
    best = [folder for folder, count in counts.items() if count == most]
    if home in best:
        return home
    if len(best) > 1:
        raise InputError(
            f"{annotations.file}: its images could be those in any of:\n{listing(best)}\n"
            "Put the folder into the image names, or move the other folders away."
        )
    return best[0]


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
