"""WebDataset shards: tar files in which `0001.jpg`, `0001.txt` and `0001.json` make one row.

Not the reader of `datasets`, which ends a stream at its first bad sample, wants one image format
throughout, and loads any tensors that it meets.
"""

import json
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, Image, IterableDataset, Value

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import files_under
from hf_multiloss.data.cells import LONE_SURROGATE
from hf_multiloss.data.formats.text import decode, parse_json, text_lines
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.rows import FAULT
from hf_multiloss.data.sources.datasets import by_split

SUFFIXES = (".tar", ".tar.gz", ".tgz")
ROWS_THAT_GIVE_COLUMNS = 100
ROWS_WRITTEN_AT_ONCE = 100


def open_shards(source: Path, streaming: bool) -> dict[str, Any]:
    """The shards under `source`, if any, by split."""
    files = files_under(source, SUFFIXES) if source.is_dir() else [source]
    return {split: _open(shards, streaming) for split, shards in by_split(files, source).items()}


def _open(shards: list[Path], streaming: bool) -> Dataset | IterableDataset:
    first = list(islice(_samples(shards[0]), ROWS_THAT_GIVE_COLUMNS))
    if not any("image" in cells for cells in first):
        cause = next((cells[FAULT] for cells in first if FAULT in cells), "it starts with no image")
        raise InputError(f"{shards[0]}: not a WebDataset shard ({cause}). Pack it with tar --sort=name.")
    names = (*dict.fromkeys(name for cells in first for name in cells if name != FAULT), FAULT)
    features = Features({**dict.fromkeys(names, Value("string")), "image": Image(decode=False)})
    # The times are part of the cache's key, so a rewritten shard is read again.
    stamped = [(str(shard), shard.stat().st_mtime_ns) for shard in shards]
    arguments = {"features": features, "gen_kwargs": {"shards": stamped, "names": names}}
    if streaming:
        return IterableDataset.from_generator(_rows, **arguments)
    return Dataset.from_generator(_rows, **arguments, writer_batch_size=ROWS_WRITTEN_AT_ONCE)


def _rows(shards: list[tuple[str, int]], names: Sequence[str]) -> Iterator[dict[str, Any]]:
    for shard, _ in shards:
        for cells in _samples(Path(shard)):
            yield {name: cells.get(name) for name in names}


def _samples(shard: Path) -> Iterator[dict[str, Any]]:
    try:
        with tarfile.open(shard, "r|*") as archive:
            members = (one for one in archive if one.isfile() and not Path(one.name).name.startswith("."))
            for _, sample in groupby(members, lambda member: _key_of(member.name)):
                files = {one.name: content.read() for one in sample if (content := archive.extractfile(one))}
                yield from (_cells(shard, one) for one in _samples_among(files))
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        yield {FAULT: f"the rest of {shard} cannot be read ({error})"}


def _key_of(name: str) -> tuple[str, str]:
    folder, file = posixpath.split(name)
    return folder, file.partition(".")[0]


def _samples_among(files: dict[str, bytes]) -> list[dict[str, bytes]]:
    """Of one key. They are one sample, unless the images have dots in their names and each its own texts."""
    by_stem: dict[str, dict[str, bytes]] = {}
    for name, content in files.items():
        by_stem.setdefault(posixpath.splitext(name)[0], {})[name] = content
    images = [name for name in files if name.lower().endswith(IMAGE_SUFFIXES)]
    if images[1:] and not any(Path(name).name.count(".") == 1 for name in images):
        return list(by_stem.values())
    # Where a kind comes twice, "1.jpg" counts and "1.mask.png" does not.
    by_kind: dict[str, list[str]] = {}
    for name in files:
        by_kind.setdefault("image" if name in images else Path(name).suffix.lower(), []).append(name)
    kept = ([one for one in names if Path(one).name.count(".") == 1] or names for names in by_kind.values())
    return [{name: files[name] for names in kept for name in names}]


def _cells(shard: Path, files: dict[str, bytes]) -> dict[str, Any]:
    stated: dict[str, Any] = {}
    cells: dict[str, Any] = {}
    if (texts := [name for name in files if name.lower().endswith(".txt")])[1:]:
        cells[FAULT] = f"its captions could be in {texts[0]} or {texts[1]}"
    for name, content in files.items():
        place, suffix = f"{shard}/{name}", Path(name).suffix.lower()
        try:
            if suffix in IMAGE_SUFFIXES:
                cells["image"] = {"bytes": content, "path": place}
            elif suffix == ".txt":
                cells["caption"] = _as_cell(text_lines(decode(content, place)))
            elif suffix == ".cls":
                cells["label"] = decode(content, place)
            elif suffix == ".json" and isinstance(found := parse_json(decode(content, place), place), dict):
                stated = {key: _as_cell(value) for key, value in found.items() if key != "image"}
        except InputError as error:
            cells[FAULT] = str(error)
    return stated | cells


def _as_cell(value: object) -> str | None:
    """Samples need not agree on their types, so all is text, as in a CSV file."""
    if isinstance(value, str):
        # Arrow cannot store half a character. As a JSON list it survives, to be reported with its row.
        return json.dumps([value]) if LONE_SURROGATE.search(value) else value
    return None if value is None else json.dumps(value)
