"""The Flickr8k layout: lines of `name.jpg#0 caption`, and a list of images for each split."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.parsing import read_lines
from hf_multiloss.data.rows import NotAnnotationsError, Row, listing

STRAY_IMAGE = "2258277193_586949ec62.jpg.1"
BYTES_SNIFFED = 4096

_LINE = re.compile(r"([^\t#]+\.[a-z]{3,4}(?:\.\d+)?)(?:#[a-z]+)?#\d+(?:\s+(.*))?", re.IGNORECASE)
_SPLIT_LIST = re.compile(r"flickr_?8k\.(train|dev|test)images\.txt", re.IGNORECASE)


def is_token_file(file: Path) -> bool:
    """Whether most of the first lines are in this layout. Never raises: most text files are not data."""
    try:
        with file.open("rb") as stream:
            start = stream.read(BYTES_SNIFFED)
    except OSError:
        return False
    # The keys are ASCII, so they show in any encoding once the zero bytes of UTF-16 are gone.
    lines = [line.decode("latin-1").strip() for line in start.replace(b"\0", b"").splitlines()]
    matches = [bool(_LINE.fullmatch(line)) for line in lines if line]
    return any(matches) and sum(matches) >= len(matches) / 2


def token_rows(file: Path) -> Iterator[Row]:
    if not is_token_file(file):
        raise NotAnnotationsError(
            f'{file}: its lines are not like "name.jpg#0 caption". If it is a table, name it .csv or .tsv.'
        )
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
    captioned = {row.image for row in rows}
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
        if not (match := _LINE.fullmatch(line.strip())):
            raise InputError(f'{place}: not like "name.jpg#0 caption". Fix or remove this line.')
        yield Row(place, match[1], [match[2]])


def _read_split_lists(folder: Path) -> dict[str, list[str]]:
    splits_of: dict[str, list[str]] = {}
    for file in sorted(folder.iterdir()):
        if match := _SPLIT_LIST.fullmatch(file.name):
            for name in {line.strip() for _, line in read_lines(file)}:
                splits_of.setdefault(name, []).append(match[1])
    return splits_of
