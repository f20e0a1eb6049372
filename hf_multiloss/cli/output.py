"""Rows as lines of text, JSON or CSV. No name or text breaks its row, or becomes a formula."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

FORMATS = ("text", "jsonl", "csv")
_CONTROL = re.compile("[\x00-\x1f\x7f\x85\u2028\u2029]")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


def lines_of(rows: Iterable[Mapping[str, Any]], form: str, shown: Sequence[str]) -> Iterator[str]:
    """Text has only the columns that are `shown`."""
    for number, row in enumerate(rows):
        if form == "jsonl":
            yield json.dumps(row, ensure_ascii=False)
        elif form == "text":
            yield "\t".join(_as_text(row[name]) for name in shown if name in row)
        else:
            yield from [_csv_line(row)] * (number == 0)
            yield _csv_line(_as_cell(name, value) for name, value in row.items())


def _as_text(value: str | float) -> str:
    return _CONTROL.sub(lambda one: ascii(one[0])[1:-1], value) if isinstance(value, str) else f"{value:.4f}"


def _as_cell(column: str, value: Any) -> Any:
    if isinstance(value, str) and _FORMULA.match(value):
        return f"./{value}" if column == "image" else f"'{value}"  # a path stays one
    return value


def _csv_line(cells: Iterable[Any]) -> str:
    """Every text is quoted, since some spreadsheets would start a cell at a semicolon."""
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_STRINGS, lineterminator="").writerow(cells)
    return line.getvalue()
