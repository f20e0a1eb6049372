"""Opens what `datasets` reads itself: a Hub dataset, a saved one, and Parquet files that hold images."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet
from datasets import Dataset, Features, IterableDataset

from hf_multiloss.common.errors import InputError, cause_of
from hf_multiloss.data.sources.annotation_files import candidates, split_of
from hf_multiloss.data.sources.stored_images import holds_images
from hf_multiloss.data.splits import split_mentioned


def open_hub(name: str, config: str | None, streaming: bool = False) -> dict[str, Any]:
    advice = (
        "Check the path or the name, --dataset_config_name, the connection and, for a private dataset, "
        "`hf auth login`."
    )
    with _opening(f"{name}: no such file or folder, and it could not be loaded as a Hub dataset", advice):
        return datasets.load_dataset(name, config, streaming=streaming)


def open_saved(folder: Path) -> dict[str, Dataset]:
    """What `save_to_disk` wrote there, if anything."""
    marks = [["dataset_dict.json"], ["dataset_info.json", "state.json"]]
    if not any(all((folder / name).is_file() for name in names) for names in marks):
        return {}
    with _opening(f"{folder}: the saved dataset cannot be opened", "Save or copy it again."):
        saved = datasets.load_from_disk(str(folder))
    return {split_mentioned(folder.name) or "train": saved} if isinstance(saved, Dataset) else saved


def open_parquet(source: Path, streaming: bool) -> dict[str, Any]:
    """The Parquet files that hold images, if any, by split. Those that only name images are plain tables."""
    files = [file for file in candidates(source, (".parquet",)) if _has_images(file)]
    kind = IterableDataset if streaming else Dataset
    with _opening(f"{source}: the Parquet files cannot be read as one dataset", "Give one file or folder."):
        return {
            split: kind.from_parquet([glob.escape(str(file)) for file in shards])
            for split, shards in by_split(files, source).items()
        }


def by_split(files: Iterable[Path], source: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for file in files:
        found.setdefault(split_of(file, source) or "train", []).append(file)
    return found


def _has_images(file: Path) -> bool:
    with _opening(f"{file}: not a Parquet file", "Export or copy it again."):
        table = pyarrow.parquet.ParquetFile(file)
        features = Features.from_arrow_schema(table.schema_arrow)
        columns = [name for name, feature in features.items() if holds_images(feature)]
        first = next(table.iter_batches(1, columns=columns), None) if columns else None
    cells = first.to_pylist()[0].values() if first else ()
    return any(not isinstance(cell, dict) or cell["bytes"] for cell in cells)


@contextmanager
def _opening(failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub client, the network and every file format have errors of their own.
        raise InputError(f"{failure} ({cause_of(error)}). {advice}") from error
