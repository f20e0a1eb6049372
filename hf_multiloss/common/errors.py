"""The exceptions that the user can act on, and the wording that their messages share."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_LISTED = 10

SECONDS_FOR_THE_FIRST_PROCESS = 10


class InputError(ValueError):
    """Bad data, flags or checkpoint. The message names the place, the cause and the way out."""


class TrainingStopped(RuntimeError):
    """A run that cannot go on. Its checkpoints are whole."""


def cause_of(error: Exception) -> str:
    """A library's error on one line, to go inside a message of ours."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Ends a command with the error's message and no traceback. Works as a decorator too."""
    try:
        yield
    except (InputError, TrainingStopped) as error:
        # Most errors are the same in every process. The first one tells it, and the launcher ends the rest.
        time.sleep(SECONDS_FOR_THE_FIRST_PROCESS * (int(os.environ.get("LOCAL_RANK", 0)) > 0))
        # A data-loading worker puts its traceback in front of the message.
        sys.exit("error: " + str(error).rpartition(f"{__name__}.InputError: ")[2].strip())


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def listing(items: Iterable[object], most: int | None = MAX_LISTED) -> str:
    """The first few items, one a line, and a count of the rest."""
    items = list(items)
    lines = [f"  {item}" for item in items[:most]]
    if len(items) > len(lines):
        lines.append(f"  ... and {len(items) - len(lines):,} more")
    return "\n".join(lines)
