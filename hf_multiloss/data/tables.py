"""The file formats that hold a table. A new one is a function and an entry in `TABLE_READERS`."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hf_multiloss.data.columns import header_score
from hf_multiloss.data.parsing import json_objects, read_delimited, read_json, read_json_lines
from hf_multiloss.data.rows import NotAnnotationsError


class Table(NamedTuple):
    names: list[str]
    rows: Iterable[tuple[str, Mapping[str, Any]]]  # The place of each, for messages, and its cells.


def read_table(file: Path) -> Table:
    reader = TABLE_READERS.get(file.suffix.lower())
    if reader is None:
        raise NotAnnotationsError(f"{file}: not a table. Give a {', '.join(TABLE_READERS)} file.")
    return reader(file)


def json_table(file: Path, document: object) -> Table:
    if not isinstance(document, list) or not any(isinstance(entry, dict) for entry in document):
        raise NotAnnotationsError(f"{file}: not a list of JSON objects. Write one {{...}} for each row.")
    return _table_of(json_objects(file, document))


def _delimited_table(file: Path) -> Table:
    header, rows = read_delimited(file, header_score)
    return Table(header, ((f"{file}, row {number}", cells) for number, cells in rows))


def _json_lines_table(file: Path) -> Table:
    return _table_of((f"{file}, row {number}", cells) for number, cells in read_json_lines(file))


def _table_of(objects: Iterable[tuple[str, dict[str, Any]]]) -> Table:
    rows = list(objects)
    return Table(list(dict.fromkeys(name for _, cells in rows for name in cells)), rows)


TABLE_READERS: dict[str, Callable[[Path], Table]] = {
    ".csv": _delimited_table,
    ".tsv": _delimited_table,
    ".json": lambda file: json_table(file, read_json(file)),
    ".jsonl": _json_lines_table,
}
