"""Sets the picked cases beside their images, and runs on the same validation set beside each other.

A run keeps small copies of those images: its data may move, or have no paths at all.
"""

import base64
import io
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hf_multiloss.common import run_files
from hf_multiloss.common.errors import InputError
from hf_multiloss.common.staging import write_whole
from hf_multiloss.data.images import ImageSource, open_image
from hf_multiloss.reporting.cases import Case, Cases, Prediction, read_cases
from hf_multiloss.reporting.runs import Run, read_runs

SIDE = 320


class Card(NamedTuple):
    case: Case
    image: str | None
    predictions: list[tuple[str, Prediction]]  # each with its label


class Gallery(NamedTuple):
    runs: list[Run]  # the cases are picked by the first one's scores
    cases: Cases
    groups: dict[str, list[Card]]


def galleries(runs: Sequence[Run]) -> list[Gallery]:
    alike: dict[tuple, list[tuple[Run, Cases]]] = {}
    for run in runs:
        cases = read_cases(run)
        if subjects := tuple((case.name, case.question, *case.references) for case in cases.scored):
            alike.setdefault((cases.scoring, subjects), []).append((run, cases))
    return [_gallery(members) for members in alike.values()]


def _gallery(members: list[tuple[Run, Cases]]) -> Gallery:
    first, cases = members[0]
    kept = run_files.read_object(first.folder / run_files.THUMBNAILS)

    def card(place: int) -> Card:
        case = cases.scored[place]
        before = [("before", case.before)] if case.before else []
        after = [(run.name if members[1:] else "after", own.scored[place].after) for run, own in members]
        return Card(case, thumbnail(case, kept), before + after)

    groups = {heading: list(map(card, places)) for heading, places in cases.picks().items()}
    return Gallery([run for run, _ in members], cases, groups)


def keep_thumbnails(folder: Path, image_of_row: Callable[[int], ImageSource]) -> None:
    """For the rows of the run's predictions that its report will show."""
    cases = read_cases(read_runs([folder])[0])
    shown = [cases.scored[place] for group in cases.picks().values() for place in group]
    kept = {_key(case): shrunk(image_of_row(case.row)) for case in shown}
    write_whole(folder / run_files.THUMBNAILS, json.dumps(kept))


def thumbnail(case: Case, kept: Mapping[str, str | None]) -> str | None:
    return kept.get(_key(case)) or (shrunk(case.path) if case.path else None)


def _key(case: Case) -> str:
    return f"{case.row} {case.name}"


def shrunk(source: ImageSource, side: int = SIDE) -> str | None:
    """A JPEG in base 64, or None if the image cannot be read."""
    try:
        image = open_image(source, least_side=2 * side)
    except InputError:
        return None
    if max(image.size) > side:
        image = image.copy()  # it may be the record's own
        image.thumbnail((side, side))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85, subsampling=0, comment=b"")  # Pillow would copy the comment
    return base64.b64encode(jpeg.getvalue()).decode()
