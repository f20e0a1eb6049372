"""The published files of Flickr8k, with a list of images for each split, and of Flickr30k."""

import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import listing
from hf_multiloss.data.cells import as_text
from hf_multiloss.data.formats.delimited import cells_by_name
from hf_multiloss.data.formats.tables import Table
from hf_multiloss.data.formats.text import read_lines
from hf_multiloss.data.layouts.columns import plain_name
from hf_multiloss.data.rows import Row

STRAY_IMAGE = "2258277193_586949ec62.jpg.1"
RESULTS_HEADER = "image_name| comment_number| comment"
MISPLACED_CAPTION = "A dog runs across the grass ."

_LINE = re.compile(r"([^\t#]+\.[a-z]{3,4}(?:\.\d+)?)(?:#[a-z]+)?#\d+(?:\s+(.*))?", re.IGNORECASE)
_SPLIT_LIST = re.compile(r"flickr_?8k\.(train|dev|test)images\.txt", re.IGNORECASE)


def are_tokens(lines: list[str]) -> bool:
    """Whether most of the lines are like `name.jpg#0 caption`."""
    matches = [bool(_LINE.fullmatch(line)) for line in lines]
    return any(matches) and sum(matches) >= len(matches) / 2


def results_table(file: Path) -> Table:
    """Flickr30k's results.csv is no CSV: a quote in it is part of the caption."""
    (_, header), *lines = ((number, line.split("|", 2)) for number, line in read_lines(file))
    return Table(header, ((f"{file}, row {n}", cells_by_name(header, cells)) for n, cells in lines))


def mended(table: Table) -> Table:
    """One published row of Flickr30k lacks a "|", so its caption is in the cell of its number."""
    column = {plain_name(name): name for name in table.names}
    if not column.keys() >= {"commentnumber", "comment"}:
        return table

    def mend(place: str, cells: Mapping[str, Any]) -> Mapping[str, Any]:
        if as_text(cells.get(column["commentnumber"])).split(None, 1) != ["4", MISPLACED_CAPTION]:
            return cells
        warnings.warn(f'{place}: mended the published row that lacks a "|".', stacklevel=2)
        return {**cells, column["comment"]: MISPLACED_CAPTION}

    return Table(table.names, ((place, mend(place, cells)) for place, cells in table.rows if cells))


def token_rows(file: Path) -> Iterator[Row]:
    rows = list(_lines_as_rows(file))
    if strays := sum(row.image == STRAY_IMAGE for row in rows):
        warnings.warn(
            f'{file}: left out {strays} row(s) for "{STRAY_IMAGE}", an image that Flickr8k does not have.',
            stacklevel=2,
        )
        rows = [row for row in rows if row.image != STRAY_IMAGE]
    splits_of = _read_split_lists(file.parent)
    if not splits_of:
        return iter(rows)
    captioned = {row.image for row in rows if row.image}
    for images, notice in (
        (captioned - splits_of.keys(), "are in no split list, and go to train"),
        (splits_of.keys() - captioned, "of the split lists have no caption, and are not used"),
    ):
        if images:
            warnings.warn(
                f"{file}: {len(images):,} image(s) {notice}:\n{listing(sorted(images))}", stacklevel=2
            )
    return (row._replace(split=split) for row in rows for split in splits_of.get(row.image, ["train"]))


def _lines_as_rows(file: Path) -> Iterator[Row]:
    for number, line in read_lines(file):
        place = f"{file}, row {number}"
        if match := _LINE.fullmatch(line.strip()):
            yield Row(place, match[1], [match[2]])
        else:
            yield Row(place, "", [], fault='not like "name.jpg#0 caption"')


def _read_split_lists(folder: Path) -> dict[str, list[str]]:
    splits_of: dict[str, list[str]] = {}
    for file in sorted(folder.iterdir()):
        if match := _SPLIT_LIST.fullmatch(file.name):
            for name in {line.strip() for _, line in read_lines(file)}:
                splits_of.setdefault(name, []).append(match[1])
    return splits_of
