"""Writes `report.html` from the saved files of one run or several."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.run_files import is_our_report
from hf_multiloss.common.staging import write_whole
from hf_multiloss.reporting.runs import read_runs


def write_report(runs: Sequence[Path], target: Path, log_history: list[dict] | None = None) -> bool:
    """For the end of a run, so a failure gives a warning and False. `log_history` replaces the saved logs."""
    with sparing_the_run():
        write_report_or_raise(runs, target, log_history)
        return True
    return False


def write_report_or_raise(
    runs: Sequence[Path], target: Path, log_history: list[dict] | None = None, is_named: bool = False
) -> None:
    """Unless the target `is_named` by the user, only an earlier report of ours is replaced."""
    try:
        found = read_runs(runs, log_history)
        if target.exists() and not target.is_file():
            raise InputError(f'"{target}" is not a file. Give the report a name such as report.html.')
        if target.exists() and not (is_named or is_our_report(target)):
            raise InputError(
                f'"{target}" is not a report of ours. Move it, or name another file with --output.'
            )
        # Imported here, so that training does not wait for matplotlib, nor depend on it.
        from hf_multiloss.reporting.page import render

        write_whole(target, render(found))
    except OSError as error:
        raise InputError(f'Cannot make "{target}" ({error}). Check the path and the disk.') from error


@contextmanager
def sparing_the_run() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # no fault of a picture is worth a finished run
        cause = error if isinstance(error, InputError) else repr(error)
        print(f"warning: the run is whole, but its report is not: {cause}", file=sys.stderr)
