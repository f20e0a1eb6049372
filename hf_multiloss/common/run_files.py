"""The files of a run's folder, as the trainer writes them and the report reads them."""

import json
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import InputError

LOGS, METRICS, PREDICTIONS = "trainer_state.json", "all_results.json", "predictions.jsonl"
REPORT, THUMBNAILS, MISFITS = "report.html", "thumbnails.json", "worst_training_captions.json"
SETTINGS = "multiloss_settings.json"  # what a card says of the run
SPELLING = "multiloss_spelling.json"  # a part of the model
RESULTS = (METRICS, PREDICTIONS, f"test_{PREDICTIONS}", LOGS, THUMBNAILS, MISFITS)
FACTS, RUN_STATE = "multiloss_run.json", "loss_state.safetensors"  # in a checkpoint that can resume
HEAD_SAMPLE = "head_sample.safetensors"  # so is this, with training texts
SHARDS = "model-?????-of-?????.safetensors"
UPLOADING, LOCK = "_uploading", ".lock"
# While it exists, the model and results beside it are those of a run that is being replaced.
EARLIER = "_earlier_run"
# Every report that we have written has this near its start.
_REPORT_MARK = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'"


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    return sorted((path for path, step in steps.items() if step.isdigit()), key=lambda path: int(steps[path]))


def is_our_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _REPORT_MARK in file.read(1000)


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return parse_object(path.read_bytes(), str(path))
    except FileNotFoundError:
        return {}


def parse_object(text: bytes, place: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except ValueError as error:
        raise damaged(place, str(error)) from error
    if not isinstance(found, dict):
        raise damaged(place, "not a JSON object")
    return found


def damaged(place: object, cause: str) -> InputError:
    return InputError(f"{place} is damaged ({cause}). Restore the file, or remove it.")
