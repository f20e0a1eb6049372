"""The rows of an ablation, and the recipe flags that each stands for."""

import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from hf_multiloss.common.errors import InputError
from hf_multiloss.training.arguments.weight_syntax import parse_weights

ALL, WITHOUT = "all", "no-"
LONGEST_FOLDER_NAME = 100


class Setting(NamedTuple):
    name: str
    flags: tuple[str, ...]

    @property
    def folder(self) -> str:
        return re.sub(r"[^\w.,=]+", "-", self.name)[:LONGEST_FOLDER_NAME]


def choose_settings(full: Mapping[str, float], given: Sequence[str] | None, subsets: bool) -> list[Setting]:
    """The first has the `full` weights. Without any given, the others leave out one loss, or any number."""
    if given is None:
        counts = range(1, len(full) if subsets else min(2, len(full)))
        given = [WITHOUT + ",".join(names) for count in counts for names in combinations(full, count)]
    settings = [_read(name, full) for name in dict.fromkeys([ALL, *map(str.strip, given)])]
    if len(settings) < 2:
        raise InputError("There is nothing to compare. Give two or more --loss_weights, or some --settings.")
    if len({setting.folder.casefold() for setting in settings}) < len(settings):
        raise InputError("Two of the --settings are so alike that they would share a folder. Reword one.")
    return settings


def _read(name: str, full: Mapping[str, float]) -> Setting:
    try:
        losses, *flags = shlex.split(name)
    except ValueError:
        losses, flags = "", []
    left_out = losses.removeprefix(WITHOUT).split(",") if losses.startswith(WITHOUT) else []
    if "=" in losses and not losses.startswith("-"):
        weights = parse_weights(losses)
    elif losses == ALL or (left_out and set(left_out) < set(full)):
        weights = {loss: weight for loss, weight in full.items() if loss not in left_out}
    else:
        raise InputError(
            f'--settings: cannot read "{name}". Write {ALL}, weights such as lm=1,itc=0.2, or {WITHOUT} and '
            f"some but not all of {','.join(full)}. Flags may follow, inside the quotes."
        )
    text = ",".join(f"{loss}={weight}" for loss, weight in weights.items())
    return Setting(name, (f"--loss_weights={text}", *flags))
