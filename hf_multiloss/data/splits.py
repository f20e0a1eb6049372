"""Names of splits, and seeded subsets of records."""

from __future__ import annotations

import random
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.records import has_image_paths

if TYPE_CHECKING:
    from datasets import Dataset

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1000

SPLITS = {
    "train": ("train", "training", "trainset", "restval"),
    "validation": ("validation", "val", "valid", "valset", "dev"),
    "test": ("test", "testing", "testset", "eval", "evaluation"),
}
_SPLIT_OF_WORD = {word: split for split, words in SPLITS.items() for word in words}


def split_called(name: str) -> str | None:
    """The split that has this very name: `validation` for "Dev"."""
    return _SPLIT_OF_WORD.get(name.strip().lower())


def split_mentioned(name: str) -> str | None:
    """The one split that a longer name mentions: `validation` for "captions_val2017.json"."""
    splits = {split_called(word) for word in re.findall("[a-z]+", name.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def hold_out(records: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """Returns (train, validation), with a seeded tenth of the images, from 1 to 1,000, in validation."""
    image_of_record = _image_keys(records)
    images = list(dict.fromkeys(image_of_record))
    if len(images) < 2:
        raise InputError(
            f"The training data has {len(images)} image(s) and no validation split, so none can be held out "
            "for validation. Add images, or a validation split."
        )
    count = min(max(round(len(images) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
    held_out = set(random.Random(seed).sample(images, count))
    return (
        _select(records, (row for row, image in enumerate(image_of_record) if image not in held_out)),
        _select(records, (row for row, image in enumerate(image_of_record) if image in held_out)),
    )


def sample(records: Dataset, limit: int | None, seed: int) -> Dataset:
    """Returns a seeded random subset of `limit` records, since files are often sorted by class."""
    if limit is None or limit >= len(records):
        return records
    if limit < 1:
        raise InputError(f"A sample limit of {limit} leaves no records. Give 1 or more, or no limit.")
    return _select(records, random.Random(seed).sample(range(len(records)), limit))


def _image_keys(records: Dataset) -> Sequence[Hashable]:
    """Tells images apart without decoding them: by id, else by path, else one per record."""
    if "image_id" in records.column_names:
        return records["image_id"][:]
    if has_image_paths(records):
        return records["image"][:]
    return range(len(records))


def _select(records: Dataset, rows: Iterable[int]) -> Dataset:
    # In memory, so that the processes of a run do not write the same cache file.
    return records.select(sorted(rows), keep_in_memory=True)
