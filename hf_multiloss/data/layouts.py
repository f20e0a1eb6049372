"""The annotation layouts. Each maps a file to rows; a new one is a function and an entry in a table below."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hf_multiloss.data.cells import as_text
from hf_multiloss.data.columns import find_columns, header_score
from hf_multiloss.data.delimited import find_header
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.flickr import RESULTS_HEADER, are_tokens, result_rows, token_rows
from hf_multiloss.data.official_vqa import vqa_rows
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.parsing import first_lines, json_entries, read_json
from hf_multiloss.data.rows import NotAnnotationsError, Row
from hf_multiloss.data.tables import TABLE_READERS, Table, json_lines_table, json_table, read_table


def read_rows(file: Path, options: DataOptions) -> list[Row]:
    reader = READERS.get(file.suffix.lower())
    if reader is None:
        raise NotAnnotationsError(
            f"{file}: not an annotation file. Give a {', '.join(READERS)} file or its folder."
        )
    return list(reader(file, options))


def is_annotation_text(file: Path, options: DataOptions) -> bool:
    """Most text files are notes, licences and lists, which may be empty or in any encoding."""
    try:
        lines = first_lines(file)
    except InputError:
        return False
    if are_tokens(lines):
        return True
    score = partial(header_score, options=options)
    return bool(lines) and file.stem.lower() != "readme" and score(find_header(iter(lines), score)[0]) >= 2


def _table_rows(file: Path, options: DataOptions, table: Table | None = None) -> Iterator[Row]:
    names, rows = table or read_table(file, options)
    columns = find_columns(file, names, options)
    return (columns.read(place, cells) for place, cells in rows)


def _text_rows(file: Path, options: DataOptions) -> Iterator[Row]:
    lines = first_lines(file)
    if lines[:1] == [RESULTS_HEADER]:
        return result_rows(file)
    if are_tokens(lines):
        return token_rows(file)
    if file.suffix.lower() == ".txt" and lines and not is_annotation_text(file, options):
        raise NotAnnotationsError(
            f'{file}: its lines are not like "name.jpg#0 caption", and no header like "image,caption". '
            "Add one, or name its columns with --image_column and --caption_column."
        )
    return _table_rows(file, options)


def _json_rows(file: Path, options: DataOptions) -> Iterator[Row]:
    try:
        document = read_json(file)
    except InputError as error:
        cause = error.__cause__
        # `Dataset.to_json` writes one object on each line, whatever the file is called.
        if isinstance(cause, json.JSONDecodeError) and (cause.msg, cause.lineno) == ("Extra data", 2):
            return _table_rows(file, options, json_lines_table(file))
        raise
    if not isinstance(document, dict):
        return _table_rows(file, options, json_table(file, document))
    for (key, field), layout in JSON_LAYOUTS.items():
        entries = document.get(key)
        if isinstance(entries, list) and any(isinstance(entry, dict) and field in entry for entry in entries):
            return layout(file, document)
    if header_score(list(document), options) >= 2:
        return _table_rows(file, options, json_table(file, _as_objects(document)))
    raise NotAnnotationsError(
        f'{file}: neither Karpathy JSON ("images" that have "sentences"), COCO captions ("annotations" that '
        'have a "caption"), official VQA nor a list of objects. Give such a file, or a metadata.csv.'
    )


def _as_objects(document: dict[str, Any]) -> list[dict[str, Any]]:
    """A table by columns, as pandas and `Dataset.to_dict` give it, or else a single row."""
    columns = {
        name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in document.items()
    }
    if not all(isinstance(cells, dict) for cells in columns.values()):
        return [document]
    rows = dict.fromkeys(row for cells in columns.values() for row in cells)
    return [{name: cells.get(row) for name, cells in columns.items()} for row in rows]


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


READERS: dict[str, Callable[[Path, DataOptions], Iterator[Row]]] = {
    **dict.fromkeys(TABLE_READERS, _table_rows),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".token"), _text_rows),
    ".json": _json_rows,
}
# A JSON layout is known by one of its lists and a field of that list's entries.
JSON_LAYOUTS = {
    ("images", "sentences"): _karpathy_rows,
    ("annotations", "caption"): _coco_rows,
    ("annotations", "answers"): vqa_rows,
    ("questions", "question_id"): vqa_rows,
}
