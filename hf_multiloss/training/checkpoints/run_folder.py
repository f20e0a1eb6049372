"""What a run leaves in its folder, and keeping one run from destroying another."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from hf_multiloss.common.errors import InputError, TrainingStopped
from hf_multiloss.common.run_files import FACTS, LOGS, OF_THE_REPORT, RESULTS, UPLOADING, checkpoints
from hf_multiloss.common.staging import remove


def claim(folder: Path, resume: str | bool | None, overwrite: bool) -> Path | None:
    """Checks that a run may write to the folder, and gives the checkpoint to resume from, if any."""
    if folder.is_file():
        raise InputError(f'--output_dir "{folder}" is a file. Give a folder.')
    taken = checkpoints(folder) or any((folder / name).exists() for name in (*RESULTS, "model.safetensors"))
    checkpoint = None
    if resume:
        source = folder if resume is True else Path(resume)
        # A run that was killed before its first checkpoint starts again.
        if (taken or source.resolve() != folder.resolve()) and not (checkpoint := last_checkpoint(source)):
            raise InputError(f'--resume_from_checkpoint: "{source}" holds no complete checkpoint.')
    if taken and not overwrite and not belongs_to(checkpoint, folder):
        raise InputError(
            f'"{folder}" already holds a run or a model. Choose another --output_dir, go on with '
            "--resume_from_checkpoint, or replace it with --overwrite_output_dir."
        )
    return checkpoint


def belongs_to(checkpoint: Path | None, folder: Path) -> bool:
    return checkpoint is not None and checkpoint.resolve().parent == folder.resolve()


def clear(folder: Path) -> None:
    """Removes an earlier run's checkpoints and results. Its model stays until the new one replaces it."""
    for checkpoint in [*checkpoints(folder), *folder.glob(f"{UPLOADING}-*")]:
        remove(checkpoint)
    for name in RESULTS + OF_THE_REPORT:
        (folder / name).unlink(missing_ok=True)


def rotate(folder: Path, limit: int | None, keep: Collection[Path]) -> None:
    found = checkpoints(folder)
    names = {path.name for path in keep}
    if limit and limit > 0:
        for checkpoint in [path for path in found if path.name not in names][: max(0, len(found) - limit)]:
            remove(checkpoint)


def last_checkpoint(folder: Path) -> Path | None:
    """The folder itself if it is a checkpoint, else the last complete one in it."""
    candidates = [*reversed(checkpoints(folder)), folder]
    return next((one for one in candidates if (one / FACTS).exists() and (one / LOGS).exists()), None)


@contextmanager
def explaining_failed_writes(folder: Path) -> Iterator[None]:
    try:
        yield
    except TrainingStopped:
        raise
    except (OSError, RuntimeError, SafetensorError) as error:  # torch.save raises a RuntimeError
        raise TrainingStopped(
            f'Cannot write to "{folder}" ({error}). Is the disk full? Earlier checkpoints are whole: '
            "make room, then go on with --resume_from_checkpoint."
        ) from error
