"""Loss weights that change over a run, as `--loss_schedule` gives them."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hf_multiloss.data.errors import InputError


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


def scheduled_weight(points: list[Point], start: float, step: int, total: int) -> float:
    """Straight lines from `start` at step 0 through the points, and flat after the last."""
    knots = {0.0: start} | {one.when * (total / 100 if one.is_percent else 1): one.weight for one in points}
    steps = sorted(knots)
    return float(np.interp(step, steps, [knots[one] for one in steps]))
