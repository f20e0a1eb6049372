"""Parses text, JSON and delimited files however they were saved. Knows no layout."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer

from hf_multiloss.data.errors import InputError

# Unicode only: allowed to guess among code pages, the library garbles some files, valid UTF-8 among them.
ENCODINGS = ["utf_8", "utf_16", "utf_32"]
DELIMITERS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 50
MAX_HEADER_LENGTH = 10_000

# Numbers stay as written, so that a caption 3.50 keeps its zero and the id 7 equals the id "7".
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def read_text(file: Path) -> str:
    """The file's text, with every kind of line end as a line feed."""
    try:
        decoded = charset_normalizer.from_path(file, cp_isolation=ENCODINGS).best()
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}). Check the file.") from error
    if decoded is None:
        raise InputError(
            f"{file}: the encoding is not UTF-8 or UTF-16, and a guess could garble the text. "
            'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        )
    text = str(decoded).replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError(f"{file}: the file is empty. Export it again, or remove it.")
    return text


def read_json(file: Path) -> Any:
    return _parse_json(read_text(file), file, first_row=1)


def read_lines(file: Path) -> Iterator[tuple[int, str]]:
    """Yields the number and the text of each line that is not blank."""
    return (item for item in enumerate(read_text(file).split("\n"), start=1) if item[1].strip())


def json_entries(file: Path, document: object, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place and the object of each entry in the document's list `key`."""
    entries = document.get(key) if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise InputError(f'{file}: no list called "{key}". Add it, or export the file again.')
    return json_objects(file, entries, key)


def json_objects(file: Path, entries: list[Any], key: str = "entry ") -> Iterator[tuple[str, dict[str, Any]]]:
    for index, entry in enumerate(entries):
        place = f"{file}, {key}[{index}]"
        if not isinstance(entry, dict):
            raise InputError(f"{place}: not a JSON object. Fix or remove this entry.")
        yield place, entry


def read_json_lines(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the number and the object of each row that is not blank."""
    for number, line in read_lines(file):
        value = _parse_json(line, file, first_row=number)
        if not isinstance(value, dict):
            raise InputError(f"{file}, row {number}: not a JSON object. Write one {{...}} on each line.")
        yield number, value


def read_delimited(
    file: Path, header_score: Callable[[list[str]], int]
) -> tuple[list[str], Iterator[tuple[int, dict[str, str]]]]:
    """Returns the header, and the number and cells of each row under it that is not blank.

    The header and the delimiter are the first that `header_score` rates highest. Cells stay text.
    """
    lines = io.StringIO(read_text(file))
    top = islice(lines, MAX_LINES_ABOVE_HEADER + 1)
    choices = [
        (
            next(csv.reader([line[:MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)),
            delimiter,
            number,
        )
        for number, line in enumerate(top, start=1)
        for delimiter in DELIMITERS
    ]
    header, delimiter, number = max(choices, key=lambda choice: (header_score(choice[0]), len(choice[0]) > 1))
    lines.seek(0)
    rows = csv.reader(islice(lines, number, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    return header, _cells_by_row(file, header, rows, number)


def _cells_by_row(
    file: Path, header: list[str], rows: Iterator[list[str]], header_row: int
) -> Iterator[tuple[int, dict[str, str]]]:
    width = max((index for index, name in enumerate(header, start=1) if name.strip()), default=0)
    number = header_row
    try:
        for number, cells in enumerate(rows, start=header_row + 1):
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{file}, row {number}: more cells than the header has names. "
                    "Put double quotes around a text that contains the separator, or name the column."
                )
            if "".join(cells).strip():
                yield number, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(
            f"{file}, row {number + 1}: a quoted cell does not end properly ({error}). "
            'Close the quote, and write a quote inside such a cell as "".'
        ) from error


def _parse_json(text: str, file: Path, first_row: int) -> Any:
    try:
        return JSON.decode(text)
    except json.JSONDecodeError as error:
        place = f"{file}, row {first_row + error.lineno - 1}, column {error.colno}"
        raise InputError(
            f"{place}: not valid JSON ({error.msg}). Fix it, or export the file again."
        ) from error
    except RecursionError as error:
        raise InputError(
            f"{file}, row {first_row}: JSON nested hundreds of levels deep. Flatten it."
        ) from error
