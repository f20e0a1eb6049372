"""The annotation layouts. Each maps a file to rows; a new one is a function and an entry in a table below."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any, NamedTuple

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.cells import JSON_WITHOUT_REPEATS, as_text
from hf_multiloss.data.formats.delimited import find_header
from hf_multiloss.data.formats.tables import TABLE_READERS, Table, json_lines_table, json_table, read_table
from hf_multiloss.data.formats.text import first_lines, read_json
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.layouts.coco import coco_rows, karpathy_rows
from hf_multiloss.data.layouts.columns import (
    NAMES,
    RARER_NAMES,
    Columns,
    columns_like,
    find_columns,
    header_score,
    usual_columns,
)
from hf_multiloss.data.layouts.flickr import RESULTS_HEADER, are_tokens, mended, results_table, token_rows
from hf_multiloss.data.layouts.lists import (
    are_tabbed,
    names_an_image,
    names_beside,
    parallel_table,
    tabbed_table,
)
from hf_multiloss.data.layouts.nested import KEY, UNNAMED, is_list_of_objects, nested_table
from hf_multiloss.data.layouts.vqa import vqa_rows
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.rows import NoColumnError, NotAnnotationsError, Row

FORMATS_WITH_LISTS = (".json", ".jsonl", ".jsonlines", ".ndjson", ".parquet")


class Parsed(NamedTuple):
    layout: str  # in words
    rows: Iterable[Row]
    has_unnamed_texts: bool = False


def read_rows(file: Path, options: DataOptions) -> Parsed:
    """In the usual layouts."""
    reader = READERS.get(file.suffix.lower())
    if reader is None:
        raise NotAnnotationsError(
            f"{file}: not an annotation file. Give a {', '.join(READERS)} file or its folder."
        )
    parsed = reader(file, options)
    return parsed._replace(rows=list(parsed.rows))


def read_rarer_rows(file: Path, options: DataOptions, reason: NotAnnotationsError | None = None) -> Parsed:
    """In the layouts that a file of another purpose could be taken for. `reason`: why the usual failed."""
    kind, (names, rows) = _rarer_table(file, options)
    first, rows = _peek(rows)
    if UNNAMED in names and KEY in names and not set(names) - {KEY, UNNAMED, "split"}:
        columns = Columns(KEY, [UNNAMED], [], {"split": "split"} if "split" in names else {}, [])
        if any(map(options.column_for, NAMES)):
            raise reason or NoColumnError(f"{file}: it has no columns to name. Leave the option out.")
        return Parsed(kind, list(_read(file, columns, rows)), has_unnamed_texts=True)
    is_keyed_by_file = as_text(first.get(KEY)).lower().endswith(IMAGE_SUFFIXES)
    try:
        columns = find_columns(file, names, options, [KEY] * is_keyed_by_file, first)
    except NoColumnError:
        if KEY not in names:
            raise
        columns = find_columns(file, names, options, [KEY], first)
    return Parsed(f"{kind} with {columns}", list(_read(file, columns, rows)))


def _rarer_table(file: Path, options: DataOptions) -> tuple[str, Table]:
    suffix = file.suffix.lower()
    if suffix == ".json":
        if (document := _read_one_document(file)) is None:
            return "a table", json_lines_table(file)
        if isinstance(document, dict) and not _is_by_columns(document, options):
            return "JSON by keys", nested_table(file, read_json(file, JSON_WITHOUT_REPEATS))
        return "a table", json_table(file, _as_objects(document) if isinstance(document, dict) else document)
    if suffix in (".txt", ".tsv", ".csv"):
        lines = first_lines(file)
        header = lines[0].split("\t") if lines else []
        if are_tabbed(lines) and (names_an_image(header) or not header_score(header, options)):
            return "a name and a caption on each line", tabbed_table(file)
        if suffix == ".txt" and (names := names_beside(file)):
            return f"the captions of the images in {names.name}", parallel_table(file, names)
    return "a table", read_table(file, partial(header_score, options=options))


def _is_by_columns(document: dict[str, Any], options: DataOptions) -> bool:
    names = list(document)
    roles = header_score(names, options) + bool(columns_like(RARER_NAMES["image"], names))
    return roles >= 2 and not any(map(is_list_of_objects, document.values()))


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


def _table_rows(file: Path, options: DataOptions, table: Table | None = None) -> Parsed:
    names, rows = mended(table or read_table(file, partial(header_score, options=options)))
    first, rows = _peek(rows)
    columns = usual_columns(file, names, options, first=first)
    return Parsed(f"a table with {columns}", _read(file, columns, rows))


def _read(file: Path, columns: Columns, rows: Iterable[tuple[str, Mapping[str, Any]]]) -> Iterator[Row]:
    if columns.answers and file.suffix.lower() not in FORMATS_WITH_LISTS:
        rows = list(rows)
        cells = (as_text(row.get(columns.answers[0])) for _, row in rows)
        columns = columns._replace(has_printed_lists=all(cell.startswith("[") for cell in cells if cell))
    return chain.from_iterable(starmap(columns.read_each, rows))


def _peek(rows: Iterable[Any]) -> tuple[Mapping[str, Any], Iterator[Any]]:
    """The cells of the first row, and all rows."""
    first = list(islice(rest := iter(rows), 1))
    return first[0][1] if first else {}, chain(first, rest)


def _text_rows(file: Path, options: DataOptions) -> Parsed:
    lines = first_lines(file)
    if lines[:1] == [RESULTS_HEADER]:
        return _table_rows(file, options, results_table(file))
    if are_tokens(lines):
        return Parsed("Flickr8k tokens", token_rows(file))
    if file.suffix.lower() == ".txt" and lines and not is_annotation_text(file, options):
        raise NotAnnotationsError(
            f'{file}: its lines are not like "name.jpg#0 caption", and no header like "image,caption". '
            "Add one, or name its columns with --image_column and --caption_column."
        )
    return _table_rows(file, options)


def _read_one_document(file: Path) -> Any:
    """None for one object on each line, which `Dataset.to_json` writes whatever the file is called."""
    try:
        return read_json(file) or []
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, json.JSONDecodeError) and (cause.msg, cause.lineno) == ("Extra data", 2):
            return None
        raise


def _json_rows(file: Path, options: DataOptions) -> Parsed:
    if (document := _read_one_document(file)) is None:
        return _table_rows(file, options, json_lines_table(file))
    if not isinstance(document, dict):
        return _table_rows(file, options, json_table(file, document))
    for (key, field), (name, layout) in JSON_LAYOUTS.items():
        entries = document.get(key) if isinstance(document.get(key), list) else ()
        entry = next((one for one in entries or () if isinstance(one, dict) and field in one), None)
        if entry and not _stands_alone(layout, entry, document):
            return Parsed(name, layout(file, document))
    if header_score(list(document), options) >= 2:
        return _table_rows(file, options, json_table(file, _as_objects(document)))
    raise NotAnnotationsError(
        f'{file}: neither Karpathy JSON ("images" that have "sentences"), COCO captions ("annotations" that '
        'have a "caption"), official VQA nor a list of objects. Give such a file, or a metadata.csv.'
    )


def _stands_alone(layout: Callable, entry: dict[str, Any], document: dict[str, Any]) -> bool:
    """Whether an entry is a whole row, where the layout would join it to another."""
    if layout is coco_rows:
        return "images" not in document
    return layout is vqa_rows and "question" in entry and bool({"answer", "answers"} & entry.keys())


def _as_objects(document: dict[str, Any]) -> list[dict[str, Any]]:
    """A table by columns, as pandas and `Dataset.to_dict` give it, or else a single row."""
    columns = {
        name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in document.items()
    }
    if not all(isinstance(cells, dict) for cells in columns.values()):
        return [document]
    rows = dict.fromkeys(row for cells in columns.values() for row in cells)
    return [{name: cells.get(row) for name, cells in columns.items()} for row in rows]


READERS: dict[str, Callable[[Path, DataOptions], Parsed]] = {
    **dict.fromkeys(TABLE_READERS, _table_rows),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".token"), _text_rows),
    ".json": _json_rows,
}
# A JSON layout is known by one of its lists and a field of that list's entries.
JSON_LAYOUTS = {
    ("images", "sentences"): ("Karpathy JSON", karpathy_rows),
    ("annotations", "caption"): ("COCO captions", coco_rows),
    ("annotations", "answers"): ("official VQA", vqa_rows),
    ("questions", "question_id"): ("official VQA", vqa_rows),
}
