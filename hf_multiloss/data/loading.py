"""Loads a file, a folder or a Hub dataset as records, one per image."""

import os
import re
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from hf_multiloss.data.discovery import Annotations, is_annotation_folder, read_annotations
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.hub import load_from_hub
from hf_multiloss.data.layouts import READERS
from hf_multiloss.data.locating import locate_images
from hf_multiloss.data.rows import Records
from hf_multiloss.data.splits import SPLITS, split_called
from hf_multiloss.data.storage import to_dataset


def load_image_text(source: str | os.PathLike[str]) -> DatasetDict:
    """Returns one record per image under `train`, `validation` and `test`.

    A record has `image` and `image_id`, and `captions`, `questions` and `label` as the source has them.
    `source` is an annotation file, its folder, or the `owner/name` of a Hub dataset. Only the splits that
    it has are returned; if it names none, all is `train`. No image is decoded. Missing images and empty
    texts raise one `InputError` that lists them.
    """
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (`Path.expanduser` raises on an unknown user)
    if os.fspath(source) and path.exists():
        # A linked file's images lie beside the link, as in the Hub cache.
        return _load_from_disk(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    if isinstance(source, str) and _is_hub_name(source):
        return load_from_hub(source)
    raise InputError(
        f'No such file or folder: "{source}". Give an annotation file, its folder, '
        "or a Hub dataset as owner/name."
    )


def _is_hub_name(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and Path(source).suffix.lower() not in READERS


def _load_from_disk(source: Path) -> DatasetDict:
    root = _dataset_root(source)
    records, image_ids = Records(), {}
    for annotations in read_annotations(source):
        folder, paths = locate_images(annotations)
        _add_rows(records, annotations, folder, paths)
        image_ids.update({path: _image_id(name, path, root) for name, path in paths.items()})
    by_split = records.texts_by_split(source)
    return DatasetDict(
        {split: _to_dataset(by_split[split], image_ids) for split in SPLITS if split in by_split}
    )


def _add_rows(records: Records, annotations: Annotations, folder: Path, paths: dict[str, str]) -> None:
    inside = f"{folder}{os.sep}"
    missing = set()
    for row in annotations.rows:
        path = paths.get(row.image, "")
        if not row.image:
            records.report(row, "no image file is named")
        elif not path and row.image not in missing:
            missing.add(row.image)
            records.report(row, f'no file "{row.image}" under {inside}')
        records.add(row, path, annotations.split or _split_of_image(path, inside))


def _split_of_image(path: str, inside: str) -> str:
    """One table may list the images of `train/` and `test/`."""
    if not path.startswith(inside):
        return "train"
    folders = path.removeprefix(inside).replace(os.sep, "/").split("/")[:-1]
    return next(filter(None, map(split_called, folders)), "train")


def _dataset_root(source: Path) -> Path:
    """The same folder whether the user names the dataset, one of its parts or an annotation file."""
    folder = source if source.is_dir() else source.parent
    return folder.parent if is_annotation_folder(folder) or split_called(folder.name) else folder


def _image_id(name: str, path: str, root: Path) -> str:
    """The path from the dataset's root, unless the image lies at a fixed place outside it."""
    relative = os.path.relpath(path, root).replace(os.sep, "/")
    return path if relative.startswith("../") and Path(name).is_absolute() else relative


def _to_dataset(texts: dict[str, dict[str, Any]], image_ids: dict[str, str]) -> Dataset:
    return to_dataset([{"image": path, **texts[path], "image_id": image_ids[path]} for path in texts])
