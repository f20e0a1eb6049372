"""The annotation layouts. Each maps a file to rows; a new one is a function and an entry in a table below."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hf_multiloss.data.columns import CAPTION_NAMES, IMAGE_NAMES, as_text, columns_like, find_columns
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.parsing import read_delimited, read_json, read_json_lines
from hf_multiloss.data.rows import NotCaptionsError, Row


def read_rows(file: Path) -> list[Row]:
    reader = READERS.get(file.suffix.lower())
    if reader is None:
        raise NotCaptionsError(
            f"{file}: not an annotation file. Give a {', '.join(READERS)} file or its folder."
        )
    return list(reader(file))


def _delimited_rows(file: Path) -> Iterator[Row]:
    header, table = read_delimited(file, header_score=_known_columns)
    columns = find_columns(file, header)
    return (columns.read(f"{file}, row {number}", cells) for number, cells in table)


def _known_columns(names: list[str]) -> int:
    return bool(columns_like(IMAGE_NAMES, names)) + bool(columns_like(CAPTION_NAMES, names))


def _json_lines_rows(file: Path) -> Iterator[Row]:
    table = list(read_json_lines(file))
    columns = find_columns(file, list(dict.fromkeys(name for _, cells in table for name in cells)))
    return (columns.read(f"{file}, row {number}", cells) for number, cells in table)


def _json_rows(file: Path) -> Iterator[Row]:
    document = read_json(file)
    for (key, field), layout in JSON_LAYOUTS.items():
        entries = document.get(key) if isinstance(document, dict) else None
        if isinstance(entries, list) and any(isinstance(entry, dict) and field in entry for entry in entries):
            return layout(file, document)
    raise NotCaptionsError(
        f'{file}: neither Karpathy JSON ("images" that have "sentences") nor COCO captions ("annotations" '
        'that have a "caption"). Give such a file, or a metadata.csv with the columns file_name and caption.'
    )


def _karpathy_rows(file: Path, document: dict[str, Any]) -> Iterator[Row]:
    for place, image in _entries(file, document, "images"):
        name = "/".join(filter(None, (as_text(image.get("filepath")), as_text(image.get("filename")))))
        sentences = image.get("sentences")
        captions = list(map(_sentence_text, sentences if isinstance(sentences, list) else [sentences]))
        yield Row(place, name, captions, as_text(image["split"]) if "split" in image else None)


def _sentence_text(sentence: object) -> object:
    if not isinstance(sentence, dict):
        return sentence
    tokens = sentence.get("tokens")
    return sentence.get("raw") or (" ".join(map(as_text, tokens)) if isinstance(tokens, list) else None)


def _coco_rows(file: Path, document: dict[str, Any]) -> Iterator[Row]:
    images: dict[str, Row] = {}
    for place, image in _entries(file, document, "images"):
        key, name = as_text(image.get("id")), as_text(image.get("file_name"))
        if images.setdefault(key, Row(place, name, [])).image != name:
            raise InputError(f'{place}: "{name}" and "{images[key].image}" have one id. Give each its own.')
    captioned = set()
    for place, annotation in _entries(file, document, "annotations"):
        key = as_text(annotation.get("image_id"))
        captioned.add(key)
        if key in images:
            yield Row(place, images[key].image, [annotation.get("caption")])
        else:
            yield Row(f'{place}, whose image_id "{key}" is not in "images"', "", [annotation.get("caption")])
    yield from (row for key, row in images.items() if key not in captioned)


def _entries(file: Path, document: dict[str, Any], key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(document.get(key), list):
        raise InputError(f'{file}: no list called "{key}". Add it, or export the file again.')
    for index, entry in enumerate(document[key]):
        place = f"{file}, {key}[{index}]"
        if not isinstance(entry, dict):
            raise InputError(f"{place}: not a JSON object. Fix or remove this entry.")
        yield place, entry


READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    ".csv": _delimited_rows,
    ".tsv": _delimited_rows,
    ".json": _json_rows,
    ".jsonl": _json_lines_rows,
}
# A JSON layout is known by one of its lists and a field of that list's entries.
JSON_LAYOUTS = {("images", "sentences"): _karpathy_rows, ("annotations", "caption"): _coco_rows}
