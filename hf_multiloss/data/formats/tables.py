"""The file formats that hold a table. A new one is a function and an entry in `TABLE_READERS`."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, time
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet
from python_calamine import CalamineError, CalamineWorkbook

from hf_multiloss.common.errors import InputError, listing
from hf_multiloss.data.formats.delimited import MAX_LINES_ABOVE_HEADER, cells_by_name, read_delimited
from hf_multiloss.data.formats.text import as_cells, read_json, read_json_lines
from hf_multiloss.data.rows import FAULT, NotAnnotationsError
from hf_multiloss.data.splits import split_mentioned

HeaderScore = Callable[[list[str]], int]


class Table(NamedTuple):
    names: list[str]
    rows: Iterable[tuple[str, Mapping[str, Any]]]  # The place of each, for messages, and its cells.


class _Sheet(NamedTuple):
    name: str
    score: int
    header: list[str]
    rows: list[tuple[int, list[str]]]


def read_table(file: Path, score: HeaderScore) -> Table:
    """`score` rates a line as the header, since titles may stand above that."""
    reader = TABLE_READERS.get(file.suffix.lower())
    if reader is None:
        raise NotAnnotationsError(f"{file}: not a table. Give a {', '.join(TABLE_READERS)} file.")
    return reader(file, score)


def json_table(file: Path, document: object) -> Table:
    if not isinstance(document, list) or not any(isinstance(entry, dict) for entry in document):
        raise NotAnnotationsError(f"{file}: not a list of JSON objects. Write one {{...}} for each row.")
    return table_of((f"{file}, entry [{index}]", as_cells(entry)) for index, entry in enumerate(document))


def _delimited_table(file: Path, score: HeaderScore) -> Table:
    header, rows = read_delimited(file, score)
    return Table(header, ((f"{file}, row {number}", cells) for number, cells in rows))


def json_lines_table(file: Path) -> Table:
    table = table_of(read_json_lines(file))
    if not table.names:
        place, cells = next(iter(table.rows))
        raise InputError(f"{place}: {cells.get(FAULT, 'an empty object')}. Write one {{...}} on each line.")
    return table


def table_of(objects: Iterable[tuple[str, dict[str, Any]]]) -> Table:
    rows = list(objects)
    return Table(list(dict.fromkeys(name for _, cells in rows for name in cells if name != FAULT)), rows)


def _parquet_table(file: Path) -> Table:
    try:
        table = pyarrow.parquet.ParquetFile(file).read()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{file}: not a Parquet file ({error}). Export or copy it again.") from error
    rows = (cells for batch in table.to_batches(10_000) for cells in batch.to_pylist())
    return Table(table.column_names, ((f"{file}, row {n}", cells) for n, cells in enumerate(rows, start=1)))


def _workbook_table(file: Path, score: HeaderScore) -> Table:
    """The sheet whose header fits best, or one for each split."""
    sheets = list(_sheets(file, score))
    if not sheets:
        raise InputError(f"{file}: the workbook is empty. Export it again, or remove it.")
    best = max(sheets, key=lambda sheet: sheet.score)
    chosen = [sheet for sheet in sheets if sheet.score >= 2] or [best]
    if len(chosen) > 1 and not all(split_mentioned(one.name) and one.header == best.header for one in chosen):
        raise InputError(
            f"{file}: several sheets could hold the annotations:\n{listing(one.name for one in chosen)}\n"
            "Keep one, or one per split, named train, val or test, with the same columns."
        )
    for sheet in sheets:
        if sheet not in chosen and split_mentioned(sheet.name):
            warnings.warn(
                f'{file}: the sheet "{sheet.name}" lacks the columns, and is not used.', stacklevel=2
            )
    adds_split = len(chosen) > 1 and not any(name.strip().lower() == "split" for name in best.header)
    rows = (
        (
            f"{file}, {sheet.name}, row {number}",
            cells | {"split": split_mentioned(sheet.name)} if adds_split else cells,
        )
        for sheet in chosen
        for number, values in sheet.rows
        if (cells := dict[str, Any](cells_by_name(sheet.header, values)))
    )
    return Table(best.header + ["split"] * adds_split, rows)


def _sheets(file: Path, score: HeaderScore) -> Iterator[_Sheet]:
    try:
        with CalamineWorkbook.from_path(file) as book:
            grids = {
                name: _grid(book, name, merges=file.suffix.lower() != ".ods") for name in book.sheet_names
            }
    except (CalamineError, OSError) as error:
        raise InputError(f"{file}: the workbook cannot be read ({error}). Save it again as .xlsx.") from error
    for name, grid in grids.items():
        rows = [(number, list(map(_as_shown, cells))) for number, cells in enumerate(grid, start=1)]
        if top := rows[: MAX_LINES_ABOVE_HEADER + 1]:
            number, header = max(top, key=lambda row: (score(row[1]), sum(map(bool, row[1])) > 1))
            yield _Sheet(name, score(header), header, rows[number:])


def _grid(book: CalamineWorkbook, name: str, merges: bool) -> list[list[Any]]:
    """A cell that is merged down over several rows, such as an image beside its captions, counts in each."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
    grid = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if merges else ():
        for cells in grid[top + 1 : bottom + 1]:
            if any(cell != "" for cell in cells) and column < len(cells):
                cells[column] = grid[top][column]
    return grid


def _as_shown(value: object) -> str:
    """A workbook holds 1990 as 1990.0, and a day as its midnight."""
    if isinstance(value, float):
        return f"{value:.15g}"
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)


TABLE_READERS: dict[str, Callable[[Path, HeaderScore], Table]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), _delimited_table),
    ".json": lambda file, _: json_table(file, read_json(file)),
    **dict.fromkeys((".jsonl", ".jsonlines", ".ndjson"), lambda file, _: json_lines_table(file)),
    ".parquet": lambda file, _: _parquet_table(file),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _workbook_table),
}
