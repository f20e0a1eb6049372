"""Writing files so that a kill or a full disk leaves the old ones or the new ones, and never a mixture."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_multiloss.common.keys import stable_key

STAGING, LEAVING = "_writing", "_removing"
CONFIG = "config.json"
_OUTDATED, _REPLACED = ".outdated", ".replaced"


@contextmanager
def staged(folder: Path, name: str = STAGING, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Once all is written to the given place, it replaces its namesakes and the `outdated` in `folder`.

    `outdated` is read only then.
    """
    stage = folder / name
    finish_writing(folder, name)
    discard(stage)
    stage.mkdir(parents=True)
    try:
        yield stage
        for path in filter(Path.is_file, stage.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for place in (_OUTDATED, _REPLACED):
            (stage / place).mkdir()
        for old in outdated:
            (stage / _OUTDATED / old).touch()
        stage.replace(f"{stage}-whole")  # from here on there is no way back
        finish_writing(folder, name)
    finally:
        finish_writing(folder, name)  # after Ctrl-C, the rest
        discard(stage)


def finish_writing(folder: Path, name: str = STAGING) -> None:
    """Moves in what is whole but not yet in place. It only renames, and can be interrupted and repeated."""
    whole = folder / f"{name}-whole"
    if not whole.is_dir():
        return
    # The config goes first and comes last: without it, nothing takes the folder for a model.
    if (whole / CONFIG).exists():
        (folder / CONFIG).unlink(missing_ok=True)
    for mark in whole.glob(f"{_OUTDATED}/*"):
        if (folder / mark.name).exists():
            (folder / mark.name).replace(whole / _REPLACED / mark.name)
        mark.unlink()
    for new in sorted(whole.iterdir(), key=lambda path: path.name == CONFIG):
        if new.name not in (_OUTDATED, _REPLACED):
            if new.is_dir() and (folder / new.name).is_dir():
                (folder / new.name).replace(whole / _REPLACED / new.name)
            new.replace(folder / new.name)
    discard(whole)


def write_whole(target: Path, text: str) -> None:
    # In a place of its own, since a run may be writing to the same folder.
    with staged(target.parent, f".{stable_key(target.name)}.{os.getpid()}") as stage:
        (stage / target.name).write_text(text, "utf-8", "replace")  # a file's name may not be Unicode


def remove(folder: Path) -> None:
    """The folder loses its name first, so that no half of it is ever taken for the whole."""
    leaving = folder.with_name(LEAVING)
    discard(leaving)
    folder.replace(leaving)
    discard(leaving)


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
