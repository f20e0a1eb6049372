"""The annotation layouts. Each maps a file to rows; a new one is a function and an entry in a table below."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hf_multiloss.data.cells import as_text
from hf_multiloss.data.columns import find_columns
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.flickr import token_rows
from hf_multiloss.data.official_vqa import vqa_rows
from hf_multiloss.data.parsing import json_entries, read_json
from hf_multiloss.data.rows import NotAnnotationsError, Row
from hf_multiloss.data.tables import TABLE_READERS, Table, json_table, read_table


def read_rows(file: Path) -> list[Row]:
    reader = READERS.get(file.suffix.lower())
    if reader is None:
        raise NotAnnotationsError(
            f"{file}: not an annotation file. Give a {', '.join(READERS)} file or its folder."
        )
    return list(reader(file))


def _table_rows(file: Path, table: Table) -> Iterator[Row]:
    columns = find_columns(file, table.names)
    return (columns.read(place, cells) for place, cells in table.rows)


def _json_rows(file: Path) -> Iterator[Row]:
    document = read_json(file)
    if not isinstance(document, dict):
        return _table_rows(file, json_table(file, document))
    for (key, field), layout in JSON_LAYOUTS.items():
        entries = document.get(key)
        if isinstance(entries, list) and any(isinstance(entry, dict) and field in entry for entry in entries):
            return layout(file, document)
    raise NotAnnotationsError(
        f'{file}: neither Karpathy JSON ("images" that have "sentences"), COCO captions ("annotations" that '
        'have a "caption"), official VQA nor a list of objects. Give such a file, or a metadata.csv.'
    )


def _karpathy_rows(file: Path, document: dict[str, Any]) -> Iterator[Row]:
    for place, image in json_entries(file, document, "images"):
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
    for place, image in json_entries(file, document, "images"):
        key, name = as_text(image.get("id")), as_text(image.get("file_name"))
        if images.setdefault(key, Row(place, name, [])).image != name:
            raise InputError(f'{place}: "{name}" and "{images[key].image}" have one id. Give each its own.')
    captioned = set()
    for place, annotation in json_entries(file, document, "annotations"):
        key = as_text(annotation.get("image_id"))
        captioned.add(key)
        if key in images:
            yield Row(place, images[key].image, [annotation.get("caption")])
        else:
            yield Row(f'{place}, whose image_id "{key}" is not in "images"', "", [annotation.get("caption")])
    yield from (row for key, row in images.items() if key not in captioned)


READERS: dict[str, Callable[[Path], Iterator[Row]]] = {
    **dict.fromkeys(TABLE_READERS, lambda file: _table_rows(file, read_table(file))),
    ".json": _json_rows,
    ".txt": token_rows,
}
# A JSON layout is known by one of its lists and a field of that list's entries.
JSON_LAYOUTS = {
    ("images", "sentences"): _karpathy_rows,
    ("annotations", "caption"): _coco_rows,
    ("annotations", "answers"): vqa_rows,
    ("questions", "question_id"): vqa_rows,
}
