"""What every layout is read into, and how rows become one record per image."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.splits import split_called

MAX_LISTED = 10

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class NotCaptionsError(InputError):
    """A sound file in no known layout. The search of a folder passes over it."""


class Row(NamedTuple):
    """An image and its captions as the source states them, not yet checked."""

    place: str  # For messages: "metadata.csv, row 12".
    image: str
    captions: Sequence[object]
    split: str | None = None


class Records:
    """Merges rows by split and image, and keeps every problem for one message."""

    def __init__(self) -> None:
        self._captions: dict[str, dict[str, list[str]]] = {}
        self._problems: list[str] = []

    def add(self, row: Row, image: str, default_split: str) -> None:
        """Files the row's captions under `image`, which is equal for equal images."""
        split = default_split if row.split is None else split_called(row.split)
        if split is None:
            self.report(row, f'the split "{row.split}" is not train, validation or test')
        captions = self._captions.setdefault(split or default_split, {}).setdefault(image, [])
        for caption in row.captions or [None]:
            if fault := _fault_of(caption):
                self.report(row, f'{fault} for "{row.image}"' if row.image else fault)
            else:
                captions.append(str(caption).strip())

    def report(self, row: Row, problem: str) -> None:
        self._problems.append(f"{row.place}: {problem}")

    def captions_by_split(self, source: object) -> dict[str, dict[str, list[str]]]:
        """Returns split -> image -> captions, or raises with all that was reported."""
        if self._problems:
            count = f"{len(self._problems):,} problem{'s' * (len(self._problems) > 1)}"
            raise InputError(
                f"{source} has {count}:\n{listing(self._problems)}\n"
                "Add what is missing, or fix or remove these rows."
            )
        if not self._captions:
            raise InputError(f"{source}: no rows. Add one for each image, with its name and caption.")
        return self._captions


def listing(items: Iterable[object]) -> str:
    """The first few items, one a line, and a count of the rest."""
    items = list(items)
    lines = [f"  {item}" for item in items[:MAX_LISTED]]
    if len(items) > MAX_LISTED:
        lines.append(f"  ... and {len(items) - MAX_LISTED:,} more")
    return "\n".join(lines)


def _fault_of(caption: object) -> str | None:
    if caption is None or (isinstance(caption, str) and not caption.strip()):
        return "empty caption"
    if isinstance(caption, bool) or not isinstance(caption, str | int | float):
        return f"a caption that is not text ({caption!r:.60})"
    if _LONE_SURROGATE.search(str(caption)):
        return "a caption cut in the middle of a character"
    return None
