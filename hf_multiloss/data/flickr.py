"""The published files of Flickr8k, with a list of images for each split, and of Flickr30k."""

import re
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hf_multiloss.data.parsing import read_lines
from hf_multiloss.data.rows import Row, listing

STRAY_IMAGE = "2258277193_586949ec62.jpg.1"
RESULTS_HEADER = "image_name| comment_number| comment"
MALFORMED_RESULT = "2199200615.jpg| 4   "  # The start of a published row that lacks its second "|".

_LINE = re.compile(r"([^\t#]+\.[a-z]{3,4}(?:\.\d+)?)(?:#[a-z]+)?#\d+(?:\s+(.*))?", re.IGNORECASE)
_RESULT = re.compile(r"([^|]*)\|[^|]*\|(.*)")
_SPLIT_LIST = re.compile(r"flickr_?8k\.(train|dev|test)images\.txt", re.IGNORECASE)


def are_tokens(lines: list[str]) -> bool:
    """Whether most of the lines are like `name.jpg#0 caption`."""
    matches = [bool(_LINE.fullmatch(line)) for line in lines]
    return any(matches) and sum(matches) >= len(matches) / 2


def result_rows(file: Path) -> Iterator[Row]:
    """Flickr30k's results.csv is no CSV: a quote in it is part of the caption."""
    for number, line in islice(read_lines(file), 1, None):
        place = f"{file}, row {number}"
        if line.startswith(MALFORMED_RESULT):
            warnings.warn(f'{place}: mended the published file\'s row that lacks a "|".', stacklevel=2)
            line = line.replace(MALFORMED_RESULT, f"{MALFORMED_RESULT}|")
        if match := _RESULT.fullmatch(line):
            yield Row(place, match[1].strip(), [match[2]])
        else:
            yield Row(place, "", [], fault='not like "name.jpg| 0| caption"')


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
