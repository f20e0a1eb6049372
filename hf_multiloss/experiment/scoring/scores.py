"""One model's scores or two models', with the intervals that resampling the images gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hf_multiloss.common.chance import CHANCE
from hf_multiloss.common.errors import counted
from hf_multiloss.evaluation.metrics.tallies import LEVEL, interval
from hf_multiloss.reporting.scores import NOT_SHOWN

FEWEST_IMAGES_TO_RESAMPLE = 10  # fewer say little of the noise


class ModelScores(NamedTuple):
    name: str
    metrics: dict[str, float]
    resampled: dict[str, np.ndarray]
    cases: list[dict[str, Any]]  # each with its `references` and `prediction`, and the row of its `record`

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        return {name: interval(values) for name, values in self.resampled.items()}


class Difference(NamedTuple):
    """The second model's score less the first's, on the same draws of the images."""

    value: float
    interval: tuple[float, float]
    beyond_noise: bool


@dataclass
class Scores:
    split: str
    images: int
    models: Sequence[ModelScores]

    @property
    def differences(self) -> dict[str, Difference]:
        """Of the metrics that both models have intervals for."""
        found = {}
        for first, second in zip(self.models, self.models[1:], strict=False):
            for name in filter(second.resampled.__contains__, first.resampled):
                low, high = interval(second.resampled[name] - first.resampled[name])
                is_clear = not low <= 0 <= high
                found[name] = Difference(second.metrics[name] - first.metrics[name], (low, high), is_clear)
        return found

    def to_dict(self) -> dict[str, Any]:
        models = [{"model": one.name, **one.metrics, "intervals": one.intervals} for one in self.models]
        differences = {name: one._asdict() for name, one in self.differences.items()}
        own = {"models": models, "differences": differences} if models[1:] else models[0]
        return {"split": self.split, "images": self.images, **own}

    @property
    def heading(self) -> str:
        has_intervals = self.images >= FEWEST_IMAGES_TO_RESAMPLE
        note = f"In brackets, {LEVEL:.0%} intervals." if has_intervals else "That is too few for intervals."
        return f"{self.split}: {counted(self.images, 'image')}. {note}"

    def table(self) -> Iterator[list[str]]:
        """The first row is the header."""
        differences, intervals = self.differences, [one.intervals for one in self.models]
        yield ["", *(one.name for one in self.models), *["difference", ""] * bool(differences), "chance"]
        for name in dict.fromkeys(name for one in self.models for name in one.metrics):
            if name in NOT_SHOWN or name.startswith(CHANCE):
                continue
            cells = [
                _shown(one.metrics.get(name), own.get(name))
                for one, own in zip(self.models, intervals, strict=True)
            ]
            if found := differences.get(name):
                verdict = "beyond the noise" if found.beyond_noise else "within the noise"
                cells += [_shown(found.value, found.interval, "+"), verdict]
            elif differences:
                cells += ["", ""]
            chance = max(one.metrics.get(CHANCE + name, -1) for one in self.models)
            yield [name, *cells, _shown(chance) if chance >= 0 else ""]

    def __str__(self) -> str:
        rows = list(self.table())
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            [self.heading, "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        )


def _shown(value: float | None, span: tuple[float, float] | None = None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign}.3f}" + (f" ({span[0]:{sign}.3f} to {span[1]:{sign}.3f})" if span else "")
