"""The annotation layouts. Each maps a file to rows; a new one is a function and an entry in a table below."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.formats.delimited import find_header
from hf_multiloss.data.formats.tables import TABLE_READERS, Table, json_lines_table, json_table, read_table
from hf_multiloss.data.formats.text import first_lines, read_json
from hf_multiloss.data.layouts.coco import coco_rows, karpathy_rows
from hf_multiloss.data.layouts.columns import find_columns, header_score
from hf_multiloss.data.layouts.flickr import RESULTS_HEADER, are_tokens, mended, results_table, token_rows
from hf_multiloss.data.layouts.vqa import vqa_rows
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.rows import NotAnnotationsError, Row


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
    names, rows = mended(table or read_table(file, partial(header_score, options=options)))
    columns = find_columns(file, names, options)
    return (columns.read(place, cells) for place, cells in rows)


def _text_rows(file: Path, options: DataOptions) -> Iterator[Row]:
    lines = first_lines(file)
    if lines[:1] == [RESULTS_HEADER]:
        return _table_rows(file, options, results_table(file))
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


READERS: dict[str, Callable[[Path, DataOptions], Iterator[Row]]] = {
    **dict.fromkeys(TABLE_READERS, _table_rows),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".token"), _text_rows),
    ".json": _json_rows,
}
# A JSON layout is known by one of its lists and a field of that list's entries.
JSON_LAYOUTS = {
    ("images", "sentences"): karpathy_rows,
    ("annotations", "caption"): coco_rows,
    ("annotations", "answers"): vqa_rows,
    ("questions", "question_id"): vqa_rows,
}
