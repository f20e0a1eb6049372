"""Declaring flags, and what it means to give one twice."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import field
from functools import cache
from typing import Any

from hf_multiloss.common.folders import user_path

# A second one of these may well be meant to add to the first.
ONLY_ONCE = r"dataset_config_name|config|prompt|losses|loss_(weights|schedule)|\w+_(file|folder|columns?)"
ADDING_UP = ("dataset_name", "eval_dataset_name")  # given twice, these become a list


class Store(argparse.Action):
    """argparse would keep the last value without a word. Lists add up here, and a setting is overridden."""

    _filled: argparse.Namespace | None = None

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if self._filled is namespace and isinstance(values, list):
            values = [*earlier, *values]  # type: ignore[misc]
        elif self._filled is namespace and self.dest in ADDING_UP:
            values = [*listed(earlier), values]
        elif self._filled is namespace and values != earlier:
            if re.fullmatch(ONLY_ONCE, self.dest):
                parser.error(f'{option_string} is given twice, as "{earlier}" and "{values}". Give it once')
            told = (
                "the later one counts" if "token" in self.dest.split("_") else f"{values} replaces {earlier}"
            )
            _tell(f"warning: {option_string} is given twice, so {told}.")
        self._filled = namespace
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        self.register("action", None, Store)  # here, since a subclass may add arguments as it is made
        return super().add_argument(*names, **options)


def listed(value: Any) -> list[str]:
    """The places that a flag names which may be repeated, each once however it is spelled."""
    values = value if isinstance(value, list) else [] if value is None else [value]
    return list({os.path.realpath(user_path(one)): one for one in values}.values())


def overridden(*lists: Sequence[str]) -> list[str]:
    """Joins command lines. A flag of a later one takes the place of the same flag in the earlier ones."""
    kept: dict[str, list[str]] = {}
    for words in lists:
        own: dict[str, list[str]] = {}
        name = ""
        for word in words:
            name = word.partition("=")[0][2:].replace("-", "_") if re.match(r"--[\w-]+(=|$)", word) else name
            own.setdefault(name, []).append(word)
        kept |= own
    return [word for words in kept.values() for word in words]


def flag(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def switch(help: str) -> Any:
    """True, false or left open. Like any boolean flag, it means true when it has no value."""
    return field(default=None, metadata={"help": help, "nargs": "?", "const": True})


@cache  # a command line is parsed several times
def _tell(message: str) -> None:
    print(message, file=sys.stderr)
