"""How `--loss_weights` and `--loss_schedule` are written."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from hf_multiloss.common.errors import InputError
from hf_multiloss.objective.loss import check_weights


class Point(NamedTuple):
    weight: float
    when: float
    is_percent: bool


def parse_schedule(text: str | None) -> dict[str, list[Point]]:
    points: dict[str, list[Point]] = {}
    for entry in filter(str.strip, str(text or "").split(",")):
        found = re.fullmatch(r"(\w+)=([^@]+)@([^%]+)(%?)", "".join(entry.split()))
        try:
            point = Point(float(found[2]), float(found[3]), bool(found[4])) if found else None
        except ValueError:
            point = None
        if not (found and point and all(0 <= value < math.inf for value in point)):
            raise InputError(
                f'--loss_schedule: cannot read "{entry}". Write it as itm=0@0,itm=1@200,itc=0@80%.'
            )
        points.setdefault(found[1], []).append(point)
    return points


def check_scheduled(scheduled: Iterable[str], active: Iterable[str]) -> None:
    if unknown := set(scheduled) - set(active):
        raise InputError(
            f'--loss_schedule names "{min(unknown)}", which is not on. Give it a weight in --loss_weights.'
        )


def parse_weights(text: str) -> dict[str, float]:
    weights = {}
    for entry in filter(str.strip, text.split(",")):
        name, _, number = (part.strip() for part in entry.partition("="))
        if name in weights:
            raise InputError(f'--loss_weights names "{name}" twice. Give each loss one weight.')
        try:
            weights[name] = float(number)
        except ValueError:
            raise InputError(f'--loss_weights: cannot read "{entry}". Write it as lm=1,itc=0.5.') from None
    check_weights(weights)
    return weights
