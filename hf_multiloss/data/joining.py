"""Several sources as one."""

import warnings
from collections.abc import Sequence

from datasets import Dataset, Image, concatenate_datasets

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.arrow import with_columns
from hf_multiloss.data.load import Reading, Source, read_source
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.records import has_image_paths
from hf_multiloss.data.rows import PLACES
from hf_multiloss.data.splits import hold_out


def read_joined(sources: Sequence[Source], options: DataOptions) -> Reading:
    """Each gives validation images, its own or held-out ones. Only the columns that all have are kept."""
    readings = [marked(read_source(source, options), str(number)) for number, source in enumerate(sources, 1)]
    by_split: dict[str, list[Dataset]] = {}
    for reading in readings:
        data = dict(reading.data)
        if "train" in data and "validation" not in data:
            data["train"], data["validation"] = hold_out(data["train"])
        for split, records in data.items():
            by_split.setdefault(split, []).append(records)
    parts = [records for own in by_split.values() for records in own]
    columns = [
        name
        for one in parts[:1]
        for name in one.column_names
        if all(name in part.column_names for part in parts)
    ]
    source = " and ".join(str(one.source) for one in readings)
    if parts and not {"captions", "questions"} & {*columns}:
        raise InputError(f"{source}: some have captions and some questions. Give sets of one kind.")
    if lost := {name for part in parts for name in part.column_names} - {*columns, *PLACES.values()}:
        warnings.warn(
            f"{source}: only some have {' or '.join(sorted(lost))}, so that is not used.", stacklevel=2
        )
    return Reading(
        source,
        {split: _joined([one.select_columns(columns) for one in own]) for split, own in by_split.items()},
        [problem for one in readings for problem in one.problems],
        sum(one.bad_rows for one in readings),
    )


def marked(reading: Reading, mark: str) -> Reading:
    """Two sources may each have a 0001.jpg, so its `image_id` becomes "2/0001.jpg"."""
    data = {
        split: with_columns(records, [{"image_id": f"{mark}/{one}"} for one in records["image_id"][:]])
        for split, records in reading.data.items()
    }
    return reading._replace(data=data)


def _joined(parts: list[Dataset]) -> Dataset:
    if not all(map(has_image_paths, parts)):
        parts = [
            one.cast_column("image", Image(decode=False)) if has_image_paths(one) else one for one in parts
        ]
    return concatenate_datasets(parts)
