"""Names of splits, holding images out, and seeded subsets of records."""

from __future__ import annotations

import random
import re
from bisect import bisect
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError, counted
from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.images import content_id
from hf_multiloss.data.records import Record

if TYPE_CHECKING:
    from datasets import Dataset

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1000

SPLITS = {
    "train": ("train", "training", "trainset", "restval"),
    "validation": ("validation", "val", "valid", "validate", "valset", "dev"),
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


def split_for(name: str) -> str:
    """One of ours, or else the name itself."""
    return split_called(name) or name.strip().lower()


def lot_of(record: Record) -> float:
    """From 0 to 1, by the image's bytes alone. No seed, order or other record has a say in it."""
    return stable_key(content_id(record["image"]) or str(record.get("image_id"))) / 2**63


def highest_held_out(lots: Iterable[float]) -> float:
    """Images up to this lot are held out: about a tenth, but at least one, and not all."""
    distinct = sorted(set(lots))
    if len(distinct) < 2:
        raise _too_few(len(distinct))
    return distinct[min(max(bisect(distinct, HELD_OUT_SHARE), 1), MAX_HELD_OUT, len(distinct) - 1) - 1]


def hold_out(records: Dataset) -> tuple[Dataset, Dataset]:
    """Returns (train, validation). Adding records never brings a training image into validation."""
    with ThreadPoolExecutor() as pool:
        lots = [lot for chunk in batches_of(records, 256) for lot in pool.map(lot_of, chunk)]
    highest = highest_held_out(lots)
    return _divide(records, [lot <= highest for lot in lots])


def hold_out_by_position(records: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """As runs of format 1 did, so that they can go on."""
    images = list(dict.fromkeys(ids := records["image_id"][:]))
    if len(images) < 2:
        raise _too_few(len(images))
    count = min(max(round(len(images) * HELD_OUT_SHARE), 1), MAX_HELD_OUT)
    held_out = set(random.Random(seed).sample(images, count))
    return _divide(records, [image in held_out for image in ids])


def split_to_score(source: object, data: Mapping[str, Any], name: str | None = None) -> tuple[str, Any]:
    """By default test, or else validation, or else all. Validation may be the images that a run holds out."""
    name = name or next(
        (one for one in ("test", "validation", "train") if one in data), next(iter(data), "test")
    )
    name = name if name in data else split_for(name)
    if name in data:
        return name, data[name]
    if name == "validation" and hasattr(data.get("train"), "select"):
        return name, hold_out(data["train"])[1]
    raise InputError(f'{source} has no split "{name}", only {", ".join(data)}.')


def sample(records: Dataset, limit: int | None, seed: int) -> Dataset:
    """Returns a seeded random subset of `limit` records, since files are often sorted by class."""
    if limit is None or limit >= len(records):
        return records
    if limit < 1:
        raise InputError(f"A sample limit of {limit} leaves no records. Give 1 or more, or no limit.")
    return _select(records, random.Random(seed).sample(range(len(records)), limit))


def _too_few(images: int) -> InputError:
    return InputError(
        f"The training data has {counted(images, 'distinct image')} and no validation split, so none can be "
        "held out for validation. Add images, or a validation split."
    )


def _divide(records: Dataset, is_held_out: list[bool]) -> tuple[Dataset, Dataset]:
    rows = [[row for row, held in enumerate(is_held_out) if held == side] for side in (False, True)]
    return _select(records, rows[0]), _select(records, rows[1])


def _select(records: Dataset, rows: Iterable[int]) -> Dataset:
    # In memory, so that the processes of a run do not write the same cache file.
    return records.select(sorted(rows), keep_in_memory=True)
