"""Declaring a dataclass's field as a flag of the command line."""

from dataclasses import field
from typing import Any


def flag(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def switch(help: str) -> Any:
    """True, false or left open. Like any boolean flag, it means true when it has no value."""
    return field(default=None, metadata={"help": help, "nargs": "?", "const": True})
