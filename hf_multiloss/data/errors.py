"""The exceptions that the user can act on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad data, flags or checkpoint. The message names the place, the cause and the way out."""


class TrainingStopped(RuntimeError):
    """A run that cannot go on. Its checkpoints are whole."""


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Ends a command with the error's message and no traceback. Works as a decorator too."""
    try:
        yield
    except (InputError, TrainingStopped) as error:
        # A data-loading worker puts its traceback in front of the message.
        sys.exit("error: " + str(error).rpartition(f"{__name__}.InputError: ")[2].strip())
