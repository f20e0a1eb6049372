"""Reads and scores a run's predictions one by one, and picks those worth a look."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hf_multiloss.common import run_files
from hf_multiloss.evaluation.metrics.caption import caption_scores
from hf_multiloss.evaluation.metrics.vqa import question_accuracy
from hf_multiloss.reporting.runs import Run
from hf_multiloss.reporting.scores import main_metric

MOST_SCORED = 2000
WORST, SETBACKS, SAMPLE = 6, 3, 9


class Scoring(NamedTuple):
    subject: str  # what a prediction is
    measure: str | None  # None if a prediction is only right or wrong
    score: Callable[[str, list[str]], float]


def _overlap(text: str, references: list[str]) -> float:
    return caption_scores([text], [references])["rouge_l"]  # CIDEr says nothing of one image alone


def _is_an_answer(text: str, references: list[str]) -> float:
    # The file keeps no votes, so any reference counts.
    return question_accuracy(text, {"answers": references, "weights": [1] * len(references), "votes": 1})


SCORINGS = {
    "cider": Scoring("caption", "ROUGE-L", _overlap),
    "mean_recall": Scoring("text ranked first", "ROUGE-L", _overlap),
    "vqa_accuracy": Scoring("answer", None, _is_an_answer),
    "accuracy": Scoring("class", None, lambda text, references: float(text in references)),
}


class Prediction(NamedTuple):
    text: str
    score: float


class Case(NamedTuple):
    row: int  # of the file, from 0
    name: str
    path: str | None
    question: str
    references: list[str]
    before: Prediction | None
    after: Prediction


class Cases(NamedTuple):
    scored: list[Case]
    total: int
    scoring: Scoring

    def picks(self) -> dict[str, list[int]]:
        """Places in `scored`, under their headings. No case is there twice."""
        cases, places = self.scored, range(len(self.scored))
        change = [case.after.score - case.before.score if case.before else 0 for case in cases]
        missed = [place for place in places if cases[place].after.score < 1]
        # Or, of many equally wrong ones, the first image's would fill the group.
        random.Random(0).shuffle(missed)
        worst = sorted(missed, key=lambda place: cases[place].after.score)[:WORST]
        fallen = [place for place in missed if change[place] < 0 and place not in worst]
        setbacks = sorted(fallen, key=change.__getitem__)[:SETBACKS]
        rest = [place for place in places if place not in worst + setbacks]
        groups = {"Worst cases": worst, "Worse than before": setbacks, "From the rest": _spread(rest, SAMPLE)}
        return {heading: group for heading, group in groups.items() if group}


def read_cases(run: Run) -> Cases:
    """Of a long file, `MOST_SCORED` rows. Runs on the same validation set get the same ones."""
    path, scoring = (
        run.folder / run_files.PREDICTIONS,
        SCORINGS.get(main_metric(run.results), SCORINGS["cider"]),
    )
    if not run.results or not path.exists():
        return Cases([], 0, scoring)
    with path.open("rb") as file:
        rows = [row for row, line in enumerate(file) if line.strip()]
        wanted = set(_spread(rows, MOST_SCORED))
        file.seek(0)
        scored = [_case(path, row, line, scoring) for row, line in enumerate(file) if row in wanted]
    return Cases(scored, len(rows), scoring)


def _case(path: Path, row: int, line: bytes, scoring: Scoring) -> Case:
    place = f"{path}, line {row + 1}"
    cells: Any = run_files.parse_object(line, place)
    if "prediction" not in cells or not cells.get("references") or not isinstance(cells["references"], list):
        raise run_files.damaged(place, "it needs a prediction and a list of references")
    references = list(map(str, cells["references"]))
    image = cells["image"] if isinstance(cells.get("image"), str) else None

    def scored(key: str) -> Prediction:
        return Prediction(str(cells[key]), scoring.score(str(cells[key]), references))

    name = str(cells.get("image_id", Path(image).name if image else f"row {row + 1}"))
    before = scored("before") if "before" in cells else None
    return Case(row, name, image, str(cells.get("question", "")), references, before, scored("prediction"))


def _spread[Item](items: Sequence[Item], count: int) -> list[Item]:
    """In order. Not every n-th, which would meet the same one of each image's questions."""
    chosen = random.Random(0).sample(range(len(items)), min(count, len(items)))
    return [items[place] for place in sorted(chosen)]
