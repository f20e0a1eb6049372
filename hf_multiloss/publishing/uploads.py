"""Uploading checkpoints while training goes on."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hf_multiloss.common.run_files import LOGS, UPLOADING, read_object
from hf_multiloss.common.staging import write_whole
from hf_multiloss.publishing.repository import Repository, UploadFailed


class CheckpointUploads:
    """One at a time, each from a snapshot, since the run may remove the checkpoint meanwhile."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._worker = ThreadPoolExecutor(max_workers=1)
        self._last: Future | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def start(
        self, repository: Repository, checkpoint: Path, model_files: Sequence[str], strategy: str
    ) -> None:
        """`strategy` is `hub_strategy`."""
        snapshot = checkpoint.with_name(f"{UPLOADING}-{checkpoint.name}")
        shutil.rmtree(snapshot, ignore_errors=True)
        shutil.copytree(checkpoint, snapshot, copy_function=_link_or_copy)
        state = read_object(snapshot / LOGS)
        if best := state.get("best_model_checkpoint"):  # the only local path in a checkpoint
            write_whole(snapshot / LOGS, json.dumps(state | {"best_model_checkpoint": Path(best).name}))
        place = {"checkpoint": "last-checkpoint", "all_checkpoints": checkpoint.name}.get(strategy)

        def upload() -> None:
            message = f"Training in progress, step {state['global_step']}"
            try:
                repository.upload_model(snapshot, model_files, message)
                if place:
                    repository.upload_checkpoint(snapshot, place, f"{message}, checkpoint")
            except UploadFailed as error:  # no fault of the network is worth the run
                self._warn(f"{checkpoint.name} was not uploaded, and training goes on. {error.cause}")
            finally:
                shutil.rmtree(snapshot, ignore_errors=True)

        self._last = self.submit(upload)

    def submit(self, job: Callable[[], Any]) -> Future:
        """After all earlier uploads, so that none of them overwrites it."""
        return self._worker.submit(job)

    def wait(self) -> None:
        if self._last is not None:
            self._last.result()


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no links
        shutil.copyfile(source, target)
