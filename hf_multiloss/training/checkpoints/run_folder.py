"""Keeping a run from destroying anything: another run, the user's files, its starting model or its data."""

import filecmp
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from hf_multiloss.common.errors import InputError, TrainingStopped, listing
from hf_multiloss.common.folders import user_path
from hf_multiloss.common.run_files import (
    EARLIER,
    FACTS,
    LOCK,
    LOGS,
    REPORT,
    RESULTS,
    SETTINGS,
    SHARDS,
    SPELLING,
    UPLOADING,
    checkpoints,
    is_our_report,
    read_object,
)
from hf_multiloss.common.staging import CONFIG, discard, finish_writing, remove
from hf_multiloss.models.lora import ADAPTER_FOLDER

# What a save writes, and what else `transformers` would take for a part of the model.
OUR_MODEL = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    SHARDS,
    "model.safetensors.index.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    ADAPTER_FOLDER,
    SPELLING,
    SETTINGS,
)
ANY_MODEL = (
    *OUR_MODEL,
    "pytorch_model*.bin*",
    "adapter_config.json",
    "preprocessor_config.json",
    "vocab.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
ANOTHER_FOLDER = "Choose another --output_dir"


class Claim(NamedTuple):
    checkpoint: Path | None  # to go on from
    continues: bool  # the run that the folder holds
    replaces: bool  # an earlier run in it


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock = FileLock(self.path.absolute() / LOCK, blocking=False)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """It may be nested. The system frees the lock of a process that dies."""
        if self.path.is_file():
            raise InputError(f'--output_dir "{self.path}" is a file. Give a folder.')
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f'Another run is writing to "{self.path}". Wait for it, or choose another --output_dir.'
            ) from None
        except OSError as error:
            raise InputError(
                f'Cannot write to "{self.path}" ({error.strerror}). {ANOTHER_FOLDER}.'
            ) from error
        try:
            if self._lock.lock_counter == 1:
                finish_writing(self.path)
            yield
        finally:
            if self._lock.lock_counter == 1:
                with suppress(OSError):  # Windows removes it on release
                    Path(self._lock.lock_file).unlink()
            self._lock.release()

    def claim(
        self, resume: str | bool | None, overwrite: bool, model: Any = None, data: Iterable[Any] = ()
    ) -> Claim:
        """Checks that a run may write here. `model` and `data` are what it reads, as paths or Hub names."""
        with self.locked() if self.path.exists() else nullcontext():
            holds_run, checkpoint = self.holds_run(), None
            if resume:
                source = self.path if resume is True else Path(resume)
                # A run that was killed before its first checkpoint starts again.
                may_restart = not holds_run and source.resolve() == self.path.resolve()
                if not (checkpoint := last_checkpoint(source)) and not may_restart:
                    raise InputError(f'--resume_from_checkpoint: "{source}" holds no complete checkpoint.')
            continues = checkpoint is not None and checkpoint.resolve().parent == self.path.resolve()
            self.spare(None if continues else model, data)  # a resumed run's weights are its checkpoint's
            self._refuse_foreign([*self._foreign_results(), *self._foreign_model()])
            if holds_run and not (overwrite or continues):
                raise InputError(
                    f'"{self.path}" already holds a run or a model. {ANOTHER_FOLDER}, go on with '
                    "--resume_from_checkpoint, or replace it with --overwrite_output_dir."
                )
            return Claim(checkpoint, continues, holds_run and not continues)

    def holds_run(self) -> bool:
        """One of ours."""
        models = (self.path, *checkpoints(self.path), *checkpoints(self.path / EARLIER))
        return any(map(_holds_our_model, models)) or is_our_report(self.path / REPORT)

    def stamp(self) -> tuple[int, int] | None:
        """It changes whenever a model is saved here."""
        config = self.path / CONFIG
        return (config.stat().st_ino, config.stat().st_mtime_ns) if config.exists() else None

    def spare(self, model: Any, data: Iterable[Any] = ()) -> None:
        """Refuses if the starting model or the data is among what a run replaces."""
        replaced = [*checkpoints(self.path), *self._existing(*OUR_MODEL, *RESULTS, EARLIER)]
        for role, source in [("starting model", model), *(("data", one) for one in data)]:
            if source and (place := user_path(source).resolve()).exists():
                is_the_model = role == "starting model" and place == self.path.resolve()
                if is_the_model or any(place.is_relative_to(one.resolve()) for one in replaced):
                    raise InputError(
                        f'A run in "{self.path}" would replace its own {role}, "{source}". {ANOTHER_FOLDER}.'
                    )

    def holds_the_weights_in(self, stage: Path) -> bool:
        weights = list(stage.glob("*.safetensors"))
        return all(_is_alike(one, self.path / one.name) for one in weights) and bool(weights)

    def outdated_by(self, stage: Path) -> list[str]:
        """What goes when the model in `stage` comes: the old one, and all of a run that is being replaced."""
        self._refuse_foreign([one for one in self._foreign_model() if not _is_alike(one, stage / one.name)])
        earlier = self.path / EARLIER
        results = [
            one.name
            for one in self._results()
            if (copy := earlier / one.name).exists() and copy.stat().st_mtime_ns == one.stat().st_mtime_ns
        ]
        return [path.name for path in self._existing(*OUR_MODEL, *results, EARLIER)]

    def set_aside(self) -> None:
        """Moves the earlier run's checkpoints out of the new ones' way. Its model and results stay."""
        (earlier := self.path / EARLIER).mkdir(exist_ok=True)
        for result in self._results():
            shutil.copy2(result, earlier)  # by its date it is later told from one of the new run
        for checkpoint in checkpoints(self.path):
            discard(earlier / checkpoint.name)
            checkpoint.replace(earlier / checkpoint.name)
        for snapshot in self.path.glob(f"{UPLOADING}-*"):
            discard(snapshot)

    def _existing(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def _results(self) -> list[Path]:
        return self._existing(*RESULTS, *[REPORT] * is_our_report(self.path / REPORT))

    def _foreign_model(self) -> list[Path]:
        return [] if _holds_our_model(self.path) else self._existing(*ANY_MODEL)

    def _foreign_results(self) -> list[Path]:
        found = [one for one in checkpoints(self.path) if not _holds_our_model(one)]
        found += [one for one in self._existing(REPORT) if not is_our_report(one)]
        return found if self.holds_run() else found + self._existing(*RESULTS)

    def _refuse_foreign(self, paths: list[Path]) -> None:
        if paths:
            raise InputError(
                f'"{self.path}" holds files that no run of ours wrote, and that this one would replace or '
                f"spoil:\n{listing(sorted(path.name for path in paths))}\n{ANOTHER_FOLDER}, or move them."
            )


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


def _is_alike(one: Path, other: Path) -> bool:
    return other.exists() and filecmp.cmp(one, other, shallow=False)


def _holds_our_model(folder: Path) -> bool:
    with suppress(InputError, OSError):
        return "multiloss" in read_object(folder / CONFIG)
    return False
