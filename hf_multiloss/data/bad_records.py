"""What makes a record unusable, and when it may be left out: in loading, recipes and the trainer alike."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hf_multiloss.common.errors import InputError, counted, listing
from hf_multiloss.data.lengths import TextLimits
from hf_multiloss.data.records import (
    Records,
    entries_of,
    texts_in,
    without_images,
)
from hf_multiloss.tasks import TextKind

FIX_OR_SKIP = "Fix these, or leave them out with --skip_bad_records."


def describe(source: object, problems: Sequence[str]) -> str:
    return f"{source} has {counted(len(problems), 'problem')}:\n{listing(problems)}"


def skip_or_refuse(
    described: str, may_skip: bool, nothing_left: str | None = None, error: type[Exception] = InputError
) -> None:
    """Problems stop the job, unless the user has allowed skipping and enough is left without them."""
    if nothing_left:
        raise error(f"{described}\n{nothing_left}. Fix these.")
    if not may_skip:
        raise error(f"{described}\n{FIX_OR_SKIP}")


class Survey(NamedTuple):
    """Of records in memory. No image is decoded."""

    texts: set[str]  # all that the model reads or writes of the sound records
    longest_target: int  # of their captions or answers, in tokens with `[SEP]`
    problems: dict[int, str]  # by the record's index

    @classmethod
    def of(cls, records: Records, kind: TextKind, limits: TextLimits, check_files: bool = True) -> "Survey":
        faults: dict[int, str] = {}
        users: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for index, record in enumerate(without_images(records)):
            try:
                for use in (one for entry in entries_of(record, kind) for one in texts_in(entry)):
                    users[use].append(index)
            except InputError as error:
                faults[index] = str(error)
            path = record.get("image")
            if check_files and isinstance(path, str | os.PathLike) and not Path(path).is_file():
                faults.setdefault(index, f'there is no image file "{path}".')
        rows = limits.tokenize([text for text, _ in users]) if users else []
        lengths = dict(zip(users, map(len, rows), strict=True))
        for (text, is_target), tokens in lengths.items():
            if fault := limits.fault(tokens, text, is_target):
                faults.update(dict.fromkeys(users[text, is_target], fault))
        sound = [text for text, indices in users.items() if any(index not in faults for index in indices)]
        return cls(
            {text for text, _ in sound},
            max((lengths[text, True] - 1 for text, is_target in sound if is_target), default=0),
            {index: f"Record {index}: {faults[index]}" for index in sorted(faults)},
        )
