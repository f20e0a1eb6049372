"""Writing files so that a kill or a full disk never leaves half of one under its real name."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from hf_multiloss.common.errors import TrainingStopped

STAGING, LEAVING = "_writing", "_removing"


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Gives the place inside `folder` to write to. A failure frees that space, and names its cause."""
    try:
        yield folder / STAGING
    except (OSError, RuntimeError, SafetensorError) as error:  # torch.save raises a RuntimeError
        discard(folder / STAGING)
        if isinstance(error, TrainingStopped):
            raise
        raise TrainingStopped(
            f'Cannot write to "{folder}" ({error}). Is the disk full? Earlier checkpoints are whole: '
            "make room, then go on with --resume_from_checkpoint."
        ) from error


def discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def put_in_place(staged: Path, target: Path) -> None:
    """Renames a file or folder once its bytes are on the disk."""
    for path in [staged, *staged.rglob("*")]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    if target.is_dir():
        remove(target)
    staged.replace(target)


@contextmanager
def staged_files(folder: Path) -> Iterator[Path]:
    """What is written to the given place replaces its namesakes in `folder`, once all of it is written."""
    with writing(folder) as staging:
        discard(staging)
        staging.mkdir(parents=True)
        yield staging
        for path in sorted(staging.iterdir()):
            put_in_place(path, folder / path.name)
        staging.rmdir()


def remove(folder: Path) -> None:
    """The folder loses its name first, so that no half of it is ever taken for the whole."""
    leaving = folder.with_name(LEAVING)
    discard(leaving)
    folder.replace(leaving)
    discard(leaving)


def write_whole(target: Path, text: str) -> None:
    """A kill or a full disk leaves the earlier file."""
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")  # a file's name may not be Unicode
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
