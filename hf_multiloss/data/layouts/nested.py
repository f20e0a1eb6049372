"""JSON objects whose rows lie under a key, under the names of splits, or under each image's name."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import listing
from hf_multiloss.data.formats.tables import Table, table_of
from hf_multiloss.data.formats.text import as_cells
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.layouts.unnamed_texts import says_captions
from hf_multiloss.data.rows import NoColumnError, NotAnnotationsError
from hf_multiloss.data.splits import split_called, split_mentioned

KEY, UNNAMED = "(key)", "(value)"  # as columns
MOST_KEYS_AROUND_ROWS = 20  # more are the names of images
SAMPLED = 50
NOT_ROWS = ("info", "meta", "metadata", "licenses", "categories")

Entries = Iterator[tuple[str, dict[str, Any]]]


def nested_table(file: Path, document: dict[str, Any]) -> Table:
    """A row's key is in the column `KEY`, and a text that has no name in `UNNAMED`."""
    table = table_of(_entries(file, document, "", depth=0))
    if not any(document.values()) or not table.names:
        raise NotAnnotationsError(f"{file}: no rows. Write a list of objects, one for each image.")
    return table


def _entries(file: Path, value: Any, path: str, depth: int) -> Entries:
    if isinstance(value, list):
        yield from ((f"{file}, {path}[{index}]", as_cells(entry)) for index, entry in enumerate(value))
        return
    parts = _parts_of(value) if depth < 2 else {}
    if any(map(_split_of_key, parts)):
        for name, part in parts.items():
            yield from (
                (place, {"split": _split_of_key(name) or name} | cells)
                for place, cells in _entries(file, part, name, 2)
            )
    elif len(parts) > 1:
        raise NoColumnError(f"{file}: the rows could be under any of:\n{listing(parts)}\nKeep only one.")
    elif parts:
        [(name, part)] = parts.items()
        yield from _entries(file, part, name, depth + 1)
    else:
        for key, entry in value.items():
            place = f'{file}, {path}["{key:.60}"]'
            for one in entry if is_list_of_objects(entry) else [entry]:
                yield place, (one if isinstance(one, dict) else {UNNAMED: one}) | {KEY: key}


def _parts_of(document: dict[str, Any]) -> dict[str, Any]:
    """The entries that hold many rows, where the keys are not themselves those of rows."""
    if len(document) > MOST_KEYS_AROUND_ROWS or any(key.lower().endswith(IMAGE_SUFFIXES) for key in document):
        return {}
    containers = {
        key: part
        for key, part in document.items()
        if part and isinstance(part, list | dict) and key not in NOT_ROWS
    }
    if kinds := {type(part) for key, part in containers.items() if _split_of_key(key)}:
        return {
            key: part
            for key, part in containers.items()
            if _split_of_key(key) or _holds_rows(part) or (isinstance(part, dict) and dict in kinds)
        }
    parts = {
        key: part
        for key, part in containers.items()
        if _holds_rows(part) or (isinstance(part, dict) and says_captions(key))
    }
    shapes = {frozenset(part[0]) if isinstance(part, list) else key for key, part in parts.items()}
    if len(parts) == len(document) > len(shapes) == 1:  # each image's id has a list of its rows
        return {}
    return parts


def _split_of_key(key: str) -> str | None:
    """Of "train_data", but not of the image "train_0001"."""
    return split_called(key) or (None if re.search(r"\d", key) else split_mentioned(key))


def _holds_rows(value: Any) -> bool:
    if not isinstance(value, dict):
        return is_list_of_objects(value)
    are_files = any(
        key.lower().endswith(IMAGE_SUFFIXES) for key, _ in zip(value, range(SAMPLED), strict=False)
    )
    return are_files or (bool(value) and all(isinstance(entry, dict) for entry in value.values()))


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)
