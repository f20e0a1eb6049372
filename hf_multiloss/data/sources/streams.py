"""Turns a stream of rows into a stream of records, and takes its start aside for evaluation."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import fsspec
from datasets import Dataset, IterableDataset, concatenate_datasets, config
from PIL import Image

from hf_multiloss.common.errors import InputError, cause_of
from hf_multiloss.data.arrow import to_dataset
from hf_multiloss.data.cells import as_text
from hf_multiloss.data.images import content_id
from hf_multiloss.data.layouts.columns import Columns
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.rows import PLACES
from hf_multiloss.data.sources.datasets import NO_IMAGE, columns_of, read_row, split_of_part
from hf_multiloss.data.splits import HELD_OUT_SHARE, SPLITS, highest_held_out, lot_of, split_for


def features_of(stream: IterableDataset) -> Mapping[str, Any]:
    """A mapped or generated stream states none, so they come from its first row."""
    if stream.features is not None:
        return stream.features
    return dict.fromkeys(next(iter(stream), {}))


def undecoded(stream: IterableDataset) -> IterableDataset:
    return stream if stream.features is None else stream.decode(False)


def stream_records(place: str, stream: IterableDataset, options: DataOptions) -> IterableDataset:
    """One record for each row. A bad row has no texts, and its `problem` says why."""
    features = features_of(stream)
    convert = partial(_record, place, columns_of(place, features, options), features)
    return undecoded(stream.with_format(None)).map(convert, with_indices=True, remove_columns=list(features))


def stream_splits(
    source: object, parts: Mapping[str, IterableDataset], options: DataOptions
) -> dict[str, IterableDataset]:
    by_split: dict[str, list[IterableDataset]] = {}
    for name, part in parts.items():
        column = columns_of(source, features_of(part), options).others.get("split")
        # Each filter reads its part to the end, so the column counts only where nothing else tells splits.
        if column and len(parts) == 1:
            wanted = dict.fromkeys([*SPLITS, *map(split_for, options.chosen_splits.values())])
            pieces = {split: undecoded(part).filter(partial(_is_in, split, column)) for split in wanted}
        else:
            pieces = {split_of_part(name, parts): part}
        for split, piece in pieces.items():
            by_split.setdefault(split, []).append(piece)
    return {
        split: stream_records(
            f"{source}, {split}", pieces[0] if len(pieces) == 1 else concatenate_datasets(pieces), options
        )
        for split, pieces in by_split.items()
    }


def start_of(stream: Iterable[dict[str, Any]], place: str, images: int) -> tuple[Dataset, list[str]]:
    """The first images with the texts of all their rows so far, and the problems met on the way."""
    records: dict[str, dict[str, Any]] = {}
    problems = []
    for row in stream:
        if row.get("problem"):
            problems.append(row["problem"])
            continue
        if row["image_id"] not in records and len(records) == images:
            break
        record = records.setdefault(row["image_id"], {key: row[key] for key in row if key not in PLACES})
        for kind in PLACES.keys() & row.keys():
            record.setdefault(kind, []).extend(row[kind])
            record.setdefault(PLACES[kind], []).extend([f"{place}, image {len(records)}"] * len(row[kind]))
    return to_dataset(list(records.values())), problems


def hold_out_start(stream: IterableDataset, place: str, images: int) -> tuple[IterableDataset, Dataset]:
    """Returns (train, validation). Validation is the start of the held-out images, and none of them trains.

    Which of them come first depends on the order, so training on the others would leak once that changes.
    """
    lots: set[float] = set()
    for lot in (lot_of(record) for record in stream if not record.get("problem")):
        lots.add(lot)
        if min(lots) < HELD_OUT_SHARE < max(lots):
            highest = HELD_OUT_SHARE
            break
    else:  # a short stream
        highest = highest_held_out(lots)
    held_out = (record for record in stream if not _trains(highest, record))
    return stream.filter(partial(_trains, highest)), start_of(held_out, place, images)[0]


def hold_out_start_by_position(
    stream: IterableDataset, place: str, images: int
) -> tuple[IterableDataset, Dataset]:
    """As runs of format 1 did, so that they can go on."""
    validation, _ = start_of(_every_tenth_image(stream, images), place, images)
    return stream.filter(partial(_is_not_among, frozenset(validation["image_id"][:]))), validation


def _trains(highest: float, record: Mapping[str, Any]) -> bool:
    """A bad row does, so that it is reported."""
    return bool(record.get("problem")) or lot_of(record) > highest


def _is_not_among(image_ids: Collection[str], record: Mapping[str, Any]) -> bool:
    return record["image_id"] not in image_ids


def _every_tenth_image(stream: IterableDataset, images: int) -> Iterator[dict[str, Any]]:
    period = round(1 / HELD_OUT_SHARE)
    numbers: dict[str, int] = {}
    for record in stream:
        if not record.get("problem"):
            number = numbers.setdefault(record["image_id"], len(numbers))
            if number >= images * period:
                return
            if number % period == 1:  # Not the first, which may be the only one.
                yield record


def _record(
    place: str, columns: Columns, features: Mapping[str, Any], cells: Mapping[str, Any], index: int
) -> dict[str, Any]:
    try:
        image, no_image = _with_bytes(cells.get(columns.image)), NO_IMAGE
    except InputError as error:
        image, no_image = cells[columns.image], str(error)
    row = read_row(f"{place}[{index}]", {**cells, columns.image: _name_of(image)}, columns, features)
    image_id = row.image if isinstance(image, str) else content_id(image)
    faults = row.faults() or [no_image] * (not image_id)
    extras = {"label": row.label, "concepts": row.concepts, **(row.extras or {})}
    record = {"image": image, "image_id": image_id} | {
        key: one for key, one in extras.items() if one is not None
    }
    if not faults:
        return record | row.texts()
    kinds = [kind for kind in PLACES if getattr(row, kind) is not None]
    return record | {kind: [] for kind in kinds} | {"problem": f"{row.place}: {'; '.join(faults)}"}


def _name_of(image: Any) -> Any:
    return None if isinstance(image, Image.Image) else image


def _with_bytes(image: Any) -> Any:
    if isinstance(image, bytes):
        return {"bytes": image, "path": None}
    # A streamed Hub folder of image files gives only their addresses.
    if isinstance(image, dict) and not image.get("bytes") and _is_on_hub(image.get("path") or ""):
        return {**image, "bytes": _download(image["path"])}
    return image


def _download(address: str) -> bytes:
    """Where the Hub is busy, it waits as long and as often as `datasets` does."""
    waits = {429: config.STREAMING_READ_RATE_LIMIT_RETRY_INTERVAL}
    waits[503] = config.STREAMING_READ_SERVER_UNAVAILABLE_RETRY_INTERVAL
    tries = 0
    while True:
        try:
            with fsspec.open(address) as file:
                return file.read()
        except OSError as error:
            status, tries = getattr(getattr(error, "response", None), "status_code", None), tries + 1
            if status not in waits or tries >= config.STREAMING_READ_MAX_RETRIES:
                cause = f"HTTP {status}" if status else cause_of(error)
                raise InputError(f"{NO_IMAGE}: {address} could not be downloaded ({cause})") from error
            time.sleep(waits[status])


def _is_on_hub(path: str) -> bool:
    return path.rpartition("::")[2].startswith("hf://")


def _is_in(split: str, column: str, cells: Mapping[str, Any]) -> bool:
    """A row of no split goes to train, where it shows as a problem."""
    return (split_for(as_text(cells[column])) or "train") == split
