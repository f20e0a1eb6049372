"""Reads a run, finished or not, from its folder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_multiloss.common import run_files
from hf_multiloss.common.errors import InputError

Point = tuple[int, float]


@dataclass
class Run:
    """
    Attributes:
        results: `all_results.json`. Empty while the run has not been scored at its last step.
        planned_steps: 0 if the run is over.
    """

    name: str
    folder: Path
    logs: list[dict[str, Any]]
    results: dict[str, float]
    planned_steps: int = 0

    @property
    def steps(self) -> int:
        return _last_step(self.logs)

    @cached_property
    def series(self) -> dict[str, list[Point]]:
        """Each logged figure over time. The starting model's scores are the validation's step 0."""
        found = {
            "eval_" + key.removeprefix("before_"): [(0, value)]
            for key, value in self.results.items()
            if key.startswith("before_")
        }
        for entry in self.logs:
            for key, value in entry.items():
                found.setdefault(key, []).append((entry["step"], value))
        return found

    def named(self, prefix: str) -> dict[str, list[Point]]:
        return {key.removeprefix(prefix): one for key, one in self.series.items() if key.startswith(prefix)}

    @property
    def last_evaluation(self) -> dict[str, Any]:
        scored = (entry for entry in reversed(self.logs) if any(key.startswith("eval_") for key in entry))
        return next(scored, {})

    @property
    def losses(self) -> list[str]:
        kinds = ("loss_", "eval_loss_", "weight_", "grad_norm_")
        return list(dict.fromkeys(name for prefix in kinds for name in self.named(prefix)))


def read_runs(folders: Sequence[Path], log_history: list[dict] | None = None) -> list[Run]:
    """A folder that is given twice counts once."""
    given = {Path(folder).resolve(): Path(folder) for folder in folders}
    names = _short_names(list(given))
    return [_read(name, folder, log_history) for name, folder in zip(names, given.values(), strict=True)]


def _read(name: str, folder: Path, log_history: list[dict] | None) -> Run:
    if not folder.is_dir():
        raise InputError(f'"{folder}" is not a folder. Give the --output_dir of a run.')
    is_being_replaced = (folder / run_files.EARLIER).exists()
    final, planned = {} if is_being_replaced else _state(folder), 0
    if log_history is not None:
        logs = _entries(log_history)
    else:
        states = [state for state in (final, *map(_state, run_files.checkpoints(folder)[-1:])) if state]
        if not states:
            raise InputError(
                f'"{folder}" holds no {run_files.LOGS} and no checkpoint with one. Give the --output_dir '
                "of a run, once it has saved."
            )
        state = max(states, key=lambda state: _last_step(state["log_history"]))
        logs = state["log_history"]
        if isinstance(state.get("max_steps"), int) and state.get("global_step") != state["max_steps"]:
            planned = state["max_steps"]
    # A finished run that was resumed for more steps still has its earlier results beside it.
    is_stale = is_being_replaced or (bool(final) and _last_step(final["log_history"]) < _last_step(logs))
    results = {} if is_stale else _figures(run_files.read_object(folder / run_files.METRICS))
    return Run(name, folder, logs, results, 0 if results else planned)


def _state(folder: Path) -> dict[str, Any]:
    if not (state := run_files.read_object(folder / run_files.LOGS)):
        return {}
    history = state.get("log_history")
    if not isinstance(history, list) or not all(isinstance(entry, dict) for entry in history):
        raise run_files.damaged(folder / run_files.LOGS, "its log_history is not a list of entries")
    return state | {"log_history": _entries(history)}


def _entries(history: list[dict]) -> list[dict[str, Any]]:
    return [_figures(entry) for entry in history if isinstance(entry.get("step"), int)]


def _figures(entry: dict[str, Any]) -> dict[str, float]:
    """Strict JSON writes NaN as null."""
    numbers = ((key, math.nan if value is None else value) for key, value in entry.items())
    return {key: value for key, value in numbers if isinstance(value, int | float)}


def _last_step(logs: list[dict[str, Any]]) -> int:
    return max((entry["step"] for entry in logs), default=0)


def _short_names(folders: list[Path]) -> list[str]:
    """As much of the paths' ends as tells them apart."""
    length = 1
    while len({folder.parts[-length:] for folder in folders}) < len(folders):
        length += 1
    return [Path(*folder.parts[-length:]).as_posix() for folder in folders]
