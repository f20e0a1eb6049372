"""A zip archive is unpacked once, into the cache of `datasets`."""

import shutil
import zipfile
import zlib
from pathlib import Path

import datasets.config
from filelock import FileLock

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import walk
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.staging import discard
from hf_multiloss.data.splits import split_called


def unpacked(file: Path) -> Path:
    """The folder of its contents. A changed archive gets another."""
    key = stable_key(ascii(file), file.stat().st_size, file.stat().st_mtime_ns)
    folder = Path(datasets.config.HF_DATASETS_CACHE, "unpacked", f"{key:016x}").resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            _unpack(file, folder)
    # Zipping a folder puts everything inside one.
    places = walk(folder)
    (_, files), inner = next(places), [place for place, _ in places if place.parent == folder]
    return inner[0] if len(inner) == 1 and not files and not split_called(inner[0].name) else folder


def _unpack(file: Path, folder: Path) -> None:
    discard(stage := folder.with_suffix(".part"))
    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > shutil.disk_usage(folder.parent).free:
                raise InputError(
                    f"{file}: it unpacks to {size / 1e9:,.1f} GB, and {folder.parent} has less room. Free "
                    "some, or set HF_DATASETS_CACHE."
                )
            stage.mkdir()
            archive.extractall(stage)  # it keeps every member inside, and makes no links
        stage.replace(folder)
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
        raise InputError(f"{file}: cannot be unpacked ({error}). Unpack it, and give the folder.") from error
    finally:
        discard(stage)
