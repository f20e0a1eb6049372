"""The folder in which a bootstrapping run keeps what each stage made, so that it can go on from there."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.run_files import read_object
from hf_multiloss.common.staging import remove, write_whole
from hf_multiloss.training.checkpoints.run_folder import ANOTHER_FOLDER, RunFolder

NAME, RECORD = "bootstrap", "bootstrap_run.json"
FORMAT = 1


class Workshop:
    """Only the first process may call its methods."""

    def __init__(self, output_dir: str) -> None:
        self._run = RunFolder(output_dir)
        self.path = self._run.path / NAME
        self.start, self.audit, self.captioner = (self.path / one for one in ("start", "audit", "captioner"))
        self.judge, self.written = self.path / "judge.safetensors", self.path / "written.jsonl"
        self._record = self.path / RECORD

    def claim(self, resumes: bool, overwrites: bool, model: str | None, data: list[Any]) -> bool:
        """Changes nothing. Tells whether there is a run to go on with."""
        has_run = self._record.exists()
        if self.path.exists() and not has_run:
            raise InputError(f'"{self.path}" is not of a bootstrapping run. {ANOTHER_FOLDER}, or move it.')
        with RunFolder(self.path).locked() if has_run else nullcontext():
            pass  # it refuses while another run is at work
        for source in filter(None, (model, *data)):
            if Path(source).expanduser().resolve().is_relative_to(self.path.resolve()):
                raise InputError(f'This run would replace "{source}", which it reads. {ANOTHER_FOLDER}.')
        if has_run and not (resumes or overwrites):
            raise InputError(
                f'"{self._run.path}" already holds a run. {ANOTHER_FOLDER}, go on with '
                "--resume_from_checkpoint true, or replace it with --overwrite_output_dir."
            )
        self._run.claim(None, overwrites or has_run, model, data)
        return has_run and resumes

    def begin(self, facts: Mapping[str, Any]) -> None:
        """An earlier run's model stays until this one's is saved."""
        with self._run.locked():
            if self.path.exists():
                remove(self.path)
            if self._run.holds_run():
                self._run.set_aside()
            write_whole(self._record, json.dumps({"format": FORMAT, "made_with": facts}, indent=2) + "\n")

    def go_on(self, facts: Mapping[str, Any]) -> None:
        record = read_object(self._record)
        if record["format"] > FORMAT:
            raise InputError(f'"{self.path}" was saved by a later release. Upgrade hf_multiloss.')
        then = record["made_with"]
        if differing := sorted(name for name in {*then, *facts} if then.get(name) != facts.get(name)):
            raise InputError(
                f'"{self._run.path}" was begun with other {differing[0]}. Go on with the same, or start anew '
                "with --overwrite_output_dir in place of --resume_from_checkpoint."
            )
