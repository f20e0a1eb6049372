"""Parses CSV files and their kin, however they were saved. Knows no layout."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.formats.text import read_text
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.rows import FAULT

DELIMITERS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 50
MAX_HEADER_LENGTH = 10_000


def read_delimited(
    file: Path, header_score: Callable[[list[str]], int]
) -> tuple[list[str], Iterator[tuple[int, dict[str, str]]]]:
    """Returns the header, and the number and cells of each row under it that is not blank."""
    lines = io.StringIO(read_text(file))
    header, delimiter, number = find_header(lines, header_score)
    lines.seek(0)
    rows = csv.reader(islice(lines, number, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    return header, _cells_by_row(file, header, rows, number)


def find_header(lines: Iterator[str], header_score: Callable[[list[str]], int]) -> tuple[list[str], str, int]:
    """The header, the delimiter and the line's number: the first that `header_score` rates highest."""
    choices = [
        (
            next(csv.reader([line[:MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)),
            delimiter,
            number,
        )
        for number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER + 1), start=1)
        for delimiter in DELIMITERS
    ]
    return max(choices, key=lambda choice: (header_score(choice[0]), len(choice[0]) > 1))


def cells_by_name(header: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """Empty for a blank row."""
    return dict(zip(header, cells, strict=False)) if "".join(cells).strip() else {}


def _cells_by_row(
    file: Path, header: list[str], rows: Any, header_row: int
) -> Iterator[tuple[int, dict[str, str]]]:
    width = max((index for index, name in enumerate(header, start=1) if name.strip()), default=0)
    for number in count(header_row + 1):
        lines_read = rows.line_num
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            # An open quote has swallowed the lines below it, so they cannot be counted or skipped.
            if rows.line_num > lines_read + 1:
                raise InputError(f"{file}, row {number}: {_explain(error)}.") from error
            yield number, {FAULT: _explain(error)}
            continue
        if rows.line_num > lines_read + 1 and _holds_a_row(cells, rows.dialect.delimiter):
            raise InputError(
                f"{file}, row {number}: a quote opens a text that runs on over the next rows. Close the "
                'quote, or put the whole text in quotes and write the quote inside it as "".'
            )
        if "".join(cells[width:]).strip():
            advice = "Put double quotes around a text that contains the separator, or name the column"
            yield number, {FAULT: f"more cells than the header has names. {advice}"}
        elif named := cells_by_name(header, cells):
            yield number, named


def _holds_a_row(cells: Sequence[str], delimiter: str) -> bool:
    """Whether a later line of a cell has a cell of its own that names an image."""
    later = (line for cell in cells for line in cell.split("\n")[1:] if delimiter in line)
    return any(
        part.strip().lower().endswith(IMAGE_SUFFIXES) for line in later for part in line.split(delimiter)
    )


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"a cell of more than {csv.field_size_limit():,} characters. Shorten it, or close its quote"
    return (
        f'a quoted cell does not end properly ({error}). Close the quote, and write a quote inside it as ""'
    )
