"""Writing files so that a kill or a full disk never leaves half of one under its real name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STAGING, LEAVING = "_writing", "_removing"


@contextmanager
def staged(folder: Path, name: str = STAGING) -> Iterator[Path]:
    """What is written to the given place replaces its namesakes in `folder`, once all of it is written."""
    stage = folder / name
    discard(stage)
    stage.mkdir(parents=True)
    try:
        yield stage
        # The config comes last: without it, nothing takes the folder for a model.
        for path in sorted(stage.iterdir(), key=lambda path: (path.name == "config.json", path)):
            _put_in_place(path, folder / path.name)
    finally:
        discard(stage)


def write_whole(target: Path, text: str) -> None:
    # In a place of its own, since a run may be writing to the same folder.
    with staged(target.parent, f".{target.name}.{os.getpid()}") as stage:
        (stage / target.name).write_text(text, "utf-8", "replace")  # a file's name may not be Unicode


def remove(folder: Path) -> None:
    """The folder loses its name first, so that no half of it is ever taken for the whole."""
    leaving = folder.with_name(LEAVING)
    discard(leaving)
    folder.replace(leaving)
    discard(leaving)


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _put_in_place(written: Path, target: Path) -> None:
    """Renames a file or folder once its bytes are on the disk."""
    for path in [written, *written.rglob("*")]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    if written.is_dir() and target.is_dir():
        remove(target)
    written.replace(target)
