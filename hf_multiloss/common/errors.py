"""The exceptions that the user can act on, and the wording that their messages share."""

import io
import os
import re
import signal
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
    """Ends a command with one message and no traceback, if the fault is no bug. Works as a decorator too."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # redirected on Windows, it would have a Western code page
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        yield
    except (InputError, TrainingStopped) as error:
        # Most errors are the same in every process. The first one tells it, and the launcher ends the rest.
        time.sleep(SECONDS_FOR_THE_FIRST_PROCESS * (int(os.environ.get("LOCAL_RANK", 0)) > 0))
        # A data-loading worker puts its traceback in front of the message.
        sys.exit("error: " + str(error).rpartition(f"{__name__}.InputError: ")[2].strip())
    except KeyboardInterrupt:
        print("\nInterrupted. What was saved is whole.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # whoever read the output, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "out of memory|allocate memory|not enough memory", str(error)
        ):
            raise
        sys.exit(
            "error: Out of memory. Try a smaller batch, or in training --activation_checkpointing, "
            "--max_texts_per_image or a smaller --image_size."
        )


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def listing(items: Iterable[object], most: int | None = MAX_LISTED) -> str:
    """The first few items, one a line, and a count of the rest."""
    items = list(items)
    lines = [f"  {item}" for item in items[:most]]
    if len(items) > len(lines):
        lines.append(f"  ... and {len(items) - len(lines):,} more")
    return "\n".join(lines)
