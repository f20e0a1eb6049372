"""The files of an audit's folder."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image

from hf_multiloss.auditing.findings import Findings
from hf_multiloss.common.errors import InputError, listing
from hf_multiloss.common.folders import user_path
from hf_multiloss.common.run_files import is_our_report
from hf_multiloss.common.staging import staged
from hf_multiloss.data.images import ImageSource, content_id, open_image
from hf_multiloss.data.layouts.columns import header_score
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.records import Record
from hf_multiloss.data.sources.annotation_files import dataset_root, is_searched

SCORES, PAGE, CLEAN, IMAGES = "scores.jsonl", "audit.html", "clean.jsonl", "audit-images"
NAMES = (SCORES, PAGE, CLEAN, IMAGES)
OWN = ("image", "captions", "questions", "label", "concepts", "split")


def claim(folder: Path, overwrite: bool, sources: Iterable[Any] = ()) -> None:
    """Refuses a folder in which the audit would replace or spoil anything. `sources` are what it reads."""
    for source in filter(None, sources):
        place = user_path(source).resolve()
        home = place if place.is_dir() else place.parent
        # The new files would be taken for more annotations.
        is_among = folder.resolve().is_relative_to(dataset_root(place)) and is_searched(folder.resolve())
        if place.exists() and (is_among or folder.resolve() in (home, dataset_root(place))):
            raise InputError(
                f'"{folder}" is a part of the data, which must not change. Give another --output_dir.'
            )
    found = [name for name in NAMES if (folder / name).exists()]
    if found and not is_our_report(folder / PAGE):
        raise InputError(
            f'"{folder}" holds files that no audit wrote:\n{listing(found)}\nGive another --output_dir.'
        )
    if found and not overwrite:
        raise InputError(
            f'"{folder}" holds an audit. Give another --output_dir, or --overwrite_output_dir to replace it.'
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with staged(folder):
            pass  # now, and not after hours of work
    except OSError as error:
        raise InputError(f'Cannot write to "{folder}" ({error}). Give another --output_dir.') from error


def write_audit(findings: Findings, page: str, folder: Path) -> None:
    """All files or none. Images that are no files of their own are copied, so that the rows can name them."""
    try:
        with staged(folder) as stage, _open(stage / SCORES) as scores, _open(stage / CLEAN) as clean:
            for index, group in groupby(findings.pairs, lambda pair: pair.record):
                record, pairs = findings.records[index], list(group)
                record = {**record, "image": _path_of(record["image"], stage)}
                for pair in pairs:
                    row = {"image_id": record["image_id"], "caption": pair.caption, "score": pair.score}
                    row |= {"suspect": pair.suspect, "split": record["split"], "image": record["image"]}
                    scores.write(json_line(row))
                if kept := [pair.caption for pair in pairs if not pair.suspect]:
                    clean.write(json_line(_loadable(record) | {"captions": kept}))
            (stage / PAGE).write_text(page, "utf-8", "replace")
    except OSError as error:
        raise InputError(f'Cannot write to "{folder}" ({error}). Is the disk full?') from error


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


def read_lines(file: Path) -> Iterator[dict[str, Any]]:
    with file.open("rb") as lines:
        yield from map(json.loads, lines)


def _loadable(record: Record) -> dict[str, Any]:
    """Without any further field whose name would make it a rival to ours, such as `file_name` or `text`."""
    return {
        name: value
        for name, value in record.items()
        if name in OWN or not header_score([name], DataOptions())
    }


def _open(file: Path) -> Any:
    return file.open("w", encoding="utf-8", errors="backslashreplace")


def _path_of(image: ImageSource, stage: Path) -> str:
    if isinstance(image, dict) and image.get("bytes") is None:
        image = image["path"]
    if isinstance(image, str | os.PathLike):
        return str(Path(image).absolute())
    (stage / IMAGES).mkdir(exist_ok=True)
    if isinstance(image, dict):
        name = f"{content_id(image)}.{str(Image.open(io.BytesIO(image['bytes'])).format).lower()}"
        (stage / IMAGES / name).write_bytes(image["bytes"])
    else:
        open_image(image).save(stage / IMAGES / (name := f"{content_id(image)}.png"))
    return f"{IMAGES}/{name}"
