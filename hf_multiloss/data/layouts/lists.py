"""Text files without a header: a name and its caption on each line, or names and captions in two files."""

import csv
import re
from pathlib import Path

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.formats.tables import Table, table_of
from hf_multiloss.data.formats.text import read_lines, read_text
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.layouts.nested import KEY, UNNAMED
from hf_multiloss.data.rows import FAULT

_CAPTIONS = re.compile("(?<![a-z])(caps|captions?)(?![a-z])")
_NAMES = re.compile("(?<![a-z])((file|image|img)_?names?|names|files|images|imgs|ids)(?![a-z])")


def are_tabbed(lines: list[str]) -> bool:
    return sum(len(_cells(line)) == 2 for line in lines) > len(lines) / 2


def names_an_image(cells: list[str]) -> bool:
    return any(cell.strip().lower().endswith(IMAGE_SUFFIXES) for cell in cells)


def tabbed_table(file: Path) -> Table:
    def row(line: str) -> dict[str, str]:
        name, *texts = _cells(line)
        if names_an_image(texts) and not names_an_image([name]):  # the caption comes first
            name, *texts = *texts, name
        return {FAULT: "more than one tab"} if texts[1:] else {KEY: name, UNNAMED: "".join(texts)}

    return table_of((f"{file}, row {number}", row(line)) for number, line in read_lines(file))


def names_beside(file: Path) -> Path | None:
    """`train_filename.txt` for `train_caps.txt`."""
    pattern, has_word = _CAPTIONS.subn("*", file.name.lower())
    beside = sorted(file.parent.iterdir()) if has_word else []
    found = [one for one in beside if _NAMES.sub("*", one.name.lower()) == pattern]
    if found[1:]:
        raise InputError(
            f"{file}: its images could be those of {found[0].name} or {found[1].name}. Keep one."
        )
    return found[0] if found else None


def parallel_table(file: Path, names_file: Path) -> Table:
    """Each name has the same number of captions."""
    names = [line for _, line in read_lines(names_file)]
    # An empty line may be an empty caption, which holds the later ones in their places.
    filled = list(read_lines(file))
    with_empty = list(enumerate(read_text(file).removesuffix("\n").split("\n"), start=1))
    readings = filled, with_empty[: filled[-1][0]], with_empty
    lines = next((one for one in readings if len(one) % len(names) == 0), None)
    if lines is None:
        raise InputError(
            f"{file}: its {len(with_empty):,} lines cannot be shared among the {len(names):,} names of "
            f"{names_file.name}. Give each name the same number of captions."
        )
    each = len(lines) // len(names)
    return table_of(
        (f"{file}, row {number}", {KEY: names[index // each], UNNAMED: text})
        for index, (number, text) in enumerate(lines)
    )


def _cells(line: str) -> list[str]:
    cells = [cell.strip() for cell in line.strip().split("\t")]
    # A spreadsheet puts quotes around a cell that has any.
    return [next(csv.reader([one]))[0] if re.fullmatch('"([^"]|"")*+"', one) else one for one in cells]
