"""Recognises the image, caption and split columns of a table, and reads its rows."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.rows import NotCaptionsError, Row

# Names without case, spaces or punctuation. A later pattern counts only where no earlier one matches.
IMAGE_NAMES = ("(image)?filename", "(image|img|photo)(name|path|file)?|filepath", "file|path")
CAPTION_NAMES = (
    r"(image)?(caption|text|sentence)s?\d*",
    r"(description|comment|prompt|alttext)s?\d*",
    "title",
)

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_LIST_OF_QUOTED = re.compile(rf"\[\s*(?:{_QUOTED}[\s,]*)*\]")


class Columns(NamedTuple):
    image: str
    captions: list[str]
    split: str | None

    @property
    def names(self) -> list[str]:
        return [self.image, *self.captions, *filter(None, [self.split])]

    def read(self, place: str, cells: Mapping[str, Any]) -> Row:
        values = [cells.get(column) for column in self.captions]
        if len(values) > 1:  # Of numbered columns, an image with fewer captions leaves some empty.
            values = [value for value in values if as_text(value)]
        captions = [caption for value in values for caption in captions_in(value)]
        split = as_text(cells.get(self.split)) if self.split else None
        return Row(place, as_text(cells.get(self.image)), captions, split)


def find_columns(source: object, names: Sequence[str], images: Sequence[str] = ()) -> Columns:
    """Picks the columns by their names. `images` are columns already known to hold images."""
    images = images or columns_like(IMAGE_NAMES, names)
    captions = columns_like(CAPTION_NAMES, names)
    for role, found, usual in (("image", images, "file_name"), ("caption", captions, "caption")):
        if not found:
            raise NotCaptionsError(
                f'{source}: no {role} column among {_quoted(names)}. Name the {role} column "{usual}".'
            )
        if len(found) > 1 and not (role == "caption" and _are_numbered(found)):
            raise InputError(
                f"{source}: the {role} column could be any of {_quoted(found)}. Rename or remove all but one."
            )
    return Columns(images[0], captions, next(iter(columns_like(["split"], names)), None))


def columns_like(patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    """The names that match the first pattern which matches any."""
    for pattern in patterns:
        if found := [name for name in names if re.fullmatch(pattern, plain_name(name))]:
            return found
    return []


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def as_text(value: object) -> str:
    return "" if value is None else str(value).strip()


def captions_in(cell: object) -> Sequence[object]:
    """A cell holds one caption, a list of them, or such a list as JSON, Python or NumPy prints it."""
    if isinstance(cell, str) and _LIST_OF_QUOTED.fullmatch(cell.strip()):
        try:
            # Item by item: NumPy prints no commas, and Python would join such strings into one.
            return [_unquote(item) for item in re.findall(_QUOTED, cell)]
        except (ValueError, SyntaxError):
            return [cell]
    return cell if isinstance(cell, list) else [cell]


def _unquote(item: str) -> str:
    try:
        return json.loads(item)
    except ValueError:
        return ast.literal_eval(item)


def _are_numbered(names: Sequence[str]) -> bool:
    stems = {plain_name(name).rstrip("0123456789") for name in names}
    return len(stems) == 1 and len(set(map(plain_name, names))) == len(names)


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name:.40}"' for name in names)
