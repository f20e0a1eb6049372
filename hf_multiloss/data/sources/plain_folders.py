"""Folders without an annotation file: a text file beside each image, or a folder for each class."""

import warnings
from pathlib import Path

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import files_under
from hf_multiloss.data.cells import as_category
from hf_multiloss.data.formats.text import decode, read_bytes, text_lines
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.rows import Row
from hf_multiloss.data.sources.annotation_files import Annotations
from hf_multiloss.data.splits import split_called

SIDECAR_SUFFIXES = (".txt", ".caption")


def read_plain_folder(top: Path, classes: bool) -> list[Annotations]:
    """Empty if the folder is in neither layout. `classes`: whether names of folders may serve as texts."""
    images = files_under(top, IMAGE_SUFFIXES)
    rows = _sidecar_rows(top, images) or (_class_rows(top, images) if classes else [])
    return [Annotations(top, top, None, rows)] if rows else []


def _sidecar_rows(top: Path, images: list[Path]) -> list[Row]:
    # The sidecar of "a.jpg" is "a.txt" or "a.jpg.txt".
    sidecars = {file.with_suffix(""): file for file in files_under(top, SIDECAR_SUFFIXES)}
    sidecar_of = {image: sidecars.get(image) or sidecars.get(image.with_suffix("")) for image in images}
    if not any(sidecar_of.values()):
        return []
    rows = [_sidecar_row(image, sidecar, top) for image, sidecar in sidecar_of.items()]
    if strays := sorted(set(sidecars.values()) - set(sidecar_of.values())):
        warnings.warn(
            f"{top}: {len(strays):,} text file(s), such as {strays[0]}, have no image and are not used.",
            stacklevel=2,
        )
    return rows


def _sidecar_row(image: Path, sidecar: Path | None, top: Path) -> Row:
    name = image.relative_to(top).as_posix()
    if sidecar is None:
        return Row(str(image), name, [], fault=f'no caption file "{image.stem}.txt" beside it')
    try:
        return Row(str(sidecar), name, text_lines(decode(read_bytes(sidecar), sidecar)))
    except InputError as error:
        return Row(str(sidecar), name, [], fault=str(error).removeprefix(f"{sidecar}: "))


def _class_rows(top: Path, images: list[Path]) -> list[Row]:
    folders = {
        image: [name for name in image.relative_to(top).parts[:-1] if not split_called(name)]
        for image in images
    }
    # The classes are at the first depth where the folders differ: Images/cat/ and Images/dog/.
    for depth in range(max(map(len, folders.values()), default=0)):
        if len(classes := {names[depth] for names in folders.values() if len(names) > depth}) > 1:
            break
    else:
        return []
    warnings.warn(
        f"{top}: no annotation file, so the names of its {len(classes):,} folders, such as "
        f'"{min(classes)}", are the labels and the captions.',
        stacklevel=2,
    )
    rows = []
    for image, names in folders.items():
        label = as_category(names[depth]) if len(names) > depth else ""
        fault = None if label else "the image is in no class's folder"
        rows.append(Row(str(image), image.relative_to(top).as_posix(), [label], label=label, fault=fault))
    return rows
