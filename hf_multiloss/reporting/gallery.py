"""Sets the picked cases beside their images, and runs on the same validation set beside each other."""

from collections.abc import Sequence
from typing import NamedTuple

from hf_multiloss.common import run_files
from hf_multiloss.reporting.cases import Case, Cases, Prediction, read_cases
from hf_multiloss.reporting.runs import Run
from hf_multiloss.reporting.thumbnails import thumbnail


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
