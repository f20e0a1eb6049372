"""What makes a record unusable, and when it may be left out: in loading, recipes and the trainer alike."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hf_multiloss.common.errors import InputError, counted, listing
from hf_multiloss.data.lengths import TextLimits, count_fault
from hf_multiloss.data.records import (
    EXAMPLES,
    Records,
    entries_of,
    image_of,
    name_of,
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
    target_lengths: Counter[int]  # of their captions or answers, in tokens with `[SEP]`
    problems: dict[int, str]  # by the record's index

    def longer_than(self, new_tokens: int) -> int:
        """The number of targets that do not fit. Their `[SEP]` need not."""
        return sum(count for length, count in self.target_lengths.items() if length - 1 > new_tokens)

    @classmethod
    def of(
        cls,
        records: Records,
        kind: TextKind,
        limits: TextLimits,
        check_files: bool = True,
        drawn: int | None = None,
    ) -> "Survey":
        """A step has at most `drawn` of an image's texts."""
        faults: dict[int, str] = {}
        users: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for index, record in enumerate(without_images(records)):
            if not isinstance(record, Mapping):
                raise InputError(f"Record {index} is {record!r:.60}. One looks like {EXAMPLES[kind]}.")
            try:
                if "image" not in getattr(records, "column_names", ()):
                    image_of(record)
                entries = entries_of(record, kind)
                if fault := count_fault(min(len(entries), drawn or len(entries)), kind):
                    raise InputError(f"{name_of(record)} {fault}")
                for use in (one for entry in entries for one in texts_in(entry)):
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
            Counter(lengths[use] - 1 for use in sound if use[1] for _ in users[use]),
            {index: f"Record {index}: {faults[index]}" for index in sorted(faults)},
        )
